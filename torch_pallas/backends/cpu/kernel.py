"""A native kernel, and the function that launches it on torch's threads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
import torch

from torch_pallas.backends.cpu import jit
from torch_pallas.backends.cpu.processor import Processor
from torch_pallas.backends.host.card import Tensors
from torch_pallas.backends.host.launches import LAUNCH, Argument
from torch_pallas.errors import KernelError
from torch_pallas.executor.memory.storage import Mode


@dataclass(frozen=True, eq=False)
class Kernel:
    name: str
    operands: tuple[Argument, ...] = field(repr=False)
    sources: tuple[int | None, ...]  # for each operand, the call's argument, or None for blanks
    results: tuple[Argument, ...] = field(repr=False)
    starts: tuple[int | None, ...]  # for each result, the operand whose contents it starts with
    text: str = field(repr=False)  # LLVM's IR
    processor: Processor = field(repr=False)
    workspace: int  # bytes for each thread
    most_threads: int | None  # that have work; None where data decides
    error: Callable[[int, Tensors], KernelError] = field(repr=False)  # for a status that is not zero
    # The index, among the program's calls, of the one that it replaces with no code around it.
    position: int | None = None

    def bind(self, args: Sequence[Any]) -> list[Any]:
        """Apply it to its call's arguments, in a trace. The results start with the call's."""
        operands = (
            Mode().blank(wanted.shape, wanted.dtype)
            if source is None
            else jnp.asarray(args[source], wanted.dtype)
            for source, wanted in zip(self.sources, self.operands)
        )
        return list(LAUNCH.bind(*operands, kernel=self))

    def launcher(self) -> Callable[[Tensors], None]:
        entry = jit.load(self.text, self.processor, len(self.operands) + len(self.results))
        size, most, address = self.workspace, self.most_threads, torch.Tensor.data_ptr

        def launch(tensors: Tensors) -> None:
            threads = 1 if most == 1 else torch.get_num_threads()
            room = (
                torch.empty(size * min(threads, most or threads), dtype=torch.uint8, device="cpu")
                if size
                else None
            )
            if status := entry(threads, None if room is None else address(room), *map(address, tensors)):
                raise self.error(status, tensors)

        return launch

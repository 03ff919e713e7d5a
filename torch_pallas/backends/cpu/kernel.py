"""A native kernel, and the function that launches it on torch's threads."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from torch_pallas.backends.cpu import jit
from torch_pallas.backends.cpu.processor import Processor
from torch_pallas.backends.host.launches import Argument
from torch_pallas.errors import KernelError
from torch_pallas.executor.checks import out_of_range
from torch_pallas.ir.record import Call


@dataclass(frozen=True, eq=False)
class Kernel:
    name: str
    operands: tuple[Argument, ...] = field(repr=False)
    results: tuple[Argument, ...] = field(repr=False)
    starts: tuple[int | None, ...]  # for each result, the operand whose contents it starts with
    text: str = field(repr=False)  # LLVM's IR
    processor: Processor = field(repr=False)
    workspace: int  # bytes for each thread
    most_threads: int | None  # that have work; None where data decides
    # For an error: the user's function, the call with the user's grid, and its refs whose blocks are checked.
    checked: tuple[str, Call, Sequence[int]] = field(repr=False)

    def launcher(self) -> Callable[[Sequence[torch.Tensor]], None]:
        entry = jit.load(self.text, self.processor, len(self.operands) + len(self.results))
        size, most, address = self.workspace, self.most_threads, torch.Tensor.data_ptr

        def launch(tensors: Sequence[torch.Tensor]) -> None:
            threads = 1 if most == 1 else torch.get_num_threads()
            room = (
                torch.empty(size * min(threads, most or threads), dtype=torch.uint8, device="cpu")
                if size
                else None
            )
            if status := entry(threads, None if room is None else address(room), *map(address, tensors)):
                raise self._error(status - 1, tensors)

        return launch

    def _error(self, code: int, tensors: Sequence[torch.Tensor]) -> KernelError:
        (name, call, refs), sizes = self.checked, iter(tensors)
        grid = [int(next(sizes)) if size is None else size for size in call.grid]
        step = tuple(map(int, np.unravel_index(code // len(refs), grid)))
        return out_of_range(name, call, refs[code % len(refs)], step)

"""64-bit tensors around a program that computes in 32 bits."""

from collections.abc import Sequence

import torch

from torch_pallas.backends.place import Runner
from torch_pallas.ir.program import Program
from torch_pallas.layouts.wide import floats, integers
from torch_pallas.targets import Target

WIDE_INTEGERS = (torch.int64, torch.uint64)


def needs_words(program: Program, target: Target) -> bool:
    return bool(program.long_inputs) or (program.x64 and target.family == "tpu")


def for_target(program: Program, target: Target, results: Sequence[torch.dtype]) -> Program:
    """Return the program in the types that it runs in. `results` are the dtypes that the caller gets."""
    if program.x64 and program.in_float32:
        program = floats.in_singles(program)
    if needs_words(program, target):
        program = integers.in_words(program, str(target), [dtype in WIDE_INTEGERS for dtype in results])
    return program


def on_words(run: Runner, dtypes: Sequence[torch.dtype]) -> Runner:
    """Split each 64-bit operand for a program from `integers.in_words`, and join its results. No value is read."""

    def adapted(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        wide = {
            n: tensor.to(torch.int64) for n, tensor in enumerate(tensors) if tensor.dtype in WIDE_INTEGERS
        }
        lows = [wide[n].to(torch.int32) if n in wide else tensor for n, tensor in enumerate(tensors)]
        results = run([*lows, *(_high_words(tensor) for tensor in wide.values())])
        highs = iter(results[len(dtypes) :])
        return [
            (next(highs).long() * 2**32 + (low.long() & 0xFFFFFFFF)).to(dtype)
            if dtype in WIDE_INTEGERS
            else low
            for low, dtype in zip(results, dtypes)
        ]

    return adapted


def _high_words(tensor: torch.Tensor) -> torch.Tensor:
    return ((tensor & -(2**32)) >> 32).to(
        torch.int32
    )  # torch_xla's shift is a division that rounds towards zero

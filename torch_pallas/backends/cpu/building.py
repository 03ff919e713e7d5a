"""Turn a call into a native kernel, or raise `NotNative` and say why not."""

import functools
import math

import numpy as np
from jax.experimental import pallas as pl

from torch_pallas.backends.cpu import operations, policy
from torch_pallas.backends.cpu.codegen import module, numbers
from torch_pallas.backends.cpu.codegen.grid import Loops, overhangs
from torch_pallas.backends.cpu.codegen.instructions import NotNative
from torch_pallas.backends.cpu.kernel import Kernel
from torch_pallas.backends.cpu.processor import Processor
from torch_pallas.backends.host.card import Tensors
from torch_pallas.backends.host.launches import Argument, pointers_of
from torch_pallas.errors import KernelError
from torch_pallas.executor.blocks import rereads_padding
from torch_pallas.executor.checks import checked_refs, out_of_range
from torch_pallas.executor.generator import without_generator
from torch_pallas.ir.analyses.ramps import with_masked_ramps_as_slices
from torch_pallas.ir.analyses.work import work_of
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.passes import Pass, run_passes
from torch_pallas.ir.record import Call, describe
from torch_pallas.ir.validate import check_addressable, with_idle_blocks_in_range
from torch_pallas.layouts import buffers, recasts, tidying
from torch_pallas.layouts.complex_numbers import without_complex_numbers
from torch_pallas.layouts.written_tables import repair_written_tables

_PASSES: list[Pass[buffers.Sharing]] = [
    Pass("idle blocks", lambda call, to: with_idle_blocks_in_range(call)),
    # Native code has loops, loads and stores, and none of a TPU's pipelines, copies or generator.
    Pass("for loops", lambda call, to: tidying.without_for_loops(call)),
    Pass("batched loops", lambda call, to: tidying.with_scalar_conditions(call)),
    Pass("pipelines", lambda call, to: tidying.without_pipelines(call)),
    Pass("new refs", lambda call, to: tidying.with_new_refs_as_scratch(call)),
    Pass("copies", lambda call, to: operations.without_copies(call)),
    Pass("random bits", lambda call, to: without_generator(call)),
    Pass("written tables", lambda call, to: repair_written_tables(call)),
    Pass("bitcast refs", lambda call, to: recasts.without_bitcast_refs(call)),
    Pass("complex numbers", lambda call, to: without_complex_numbers(call, "native code")),
    Pass("ramps", lambda call, to: with_masked_ramps_as_slices(call)),
    Pass("aliases", lambda call, to: to.merge_aliases(call)),
]


def build(call: Call, processor: Processor, name: str, *, in_place: bool) -> tuple[Call, Kernel]:
    """Return the repaired call and its native kernel. `name` is that of the user's function."""
    check_addressable(call, "run on the CPU")
    _require_blocks(call)
    lowering = buffers.Sharing(in_place)
    written = run_passes(_PASSES, call, lowering)
    for operand in written.operands:
        if not numbers.has_type(operand.dtype):
            raise NotNative(f"`{operand.name}` is of the type {describe(operand)}")
    arrays = [Argument(operand.name, operand.shape, np.dtype(operand.dtype)) for operand in written.operands]
    call = written if lowering.watching else policy.tiled(written, processor)
    loops = policy.loops_for(call, [array.shape for array in arrays], in_order=bool(lowering.watching))
    _require_no_kept_padding(call, arrays, loops)
    pointers, checked = pointers_of(written, arrays, lowering.watching), checked_refs(written)
    results = [arrays[ref] for ref in pointers.written]
    plain = operations.in_plain_operations(call)
    maps = (
        plain
        if call is written or not checked
        else operations.in_plain_operations(written.replace(body=lambda *_: None))
    )
    fresh = [ref for ref, start in zip(pointers.written, pointers.starts) if start is None]
    source = module.Source(
        call, plain, loops, [*pointers.operands, *results], pointers.of_refs, fresh, maps, checked
    )
    text, workspace = module.write(source, processor)
    sizes = [call.grid[axis] for axis in loops.parallel]
    threads = 1 if work_of(call) < policy.WORTH_THREADS else math.prod(size or 0 for size in sizes) or None
    layout = tuple(pointers.operands), tuple(pointers.sources), tuple(results), tuple(pointers.starts)
    error = functools.partial(_error, name, written, checked)
    return call, Kernel(call.name, *layout, text, processor, workspace, threads, error)


def _error(name: str, call: Call, checked: list[int], status: int, tensors: Tensors) -> KernelError:
    (number, which), sizes = divmod(status - 1, len(checked)), iter(tensors)
    grid = [int(next(sizes)) if size is None else size for size in call.grid]
    return out_of_range(name, call, checked[which], tuple(map(int, np.unravel_index(number, grid))))


def _require_blocks(call: Call) -> None:
    if 0 in call.grid or any(0 in (*operand.shape, *operand.block_shape) for operand in call.operands):
        raise NotNative("its grid or one of its arrays is empty")
    if any(isinstance(dim, pl.BoundedSlice) for operand in call.operands for dim in operand.block):
        raise NotNative("data decides the size of a block")
    if call.original is None:
        raise NotNative("it uses a ref from outside the kernel")


def _require_no_kept_padding(call: Call, arrays: list[Argument], loops: Loops) -> None:
    """Refuse a kernel that reads back its stores to a block's padding. Staging drops those."""
    for ref in filter(analyse(call).is_written, call.blocked):
        outer = loops.serial[: loops.level(call, ref)]
        if any(overhangs(call, ref, arrays[ref].shape)) and rereads_padding(call, ref, outer):
            raise NotNative(
                f"a later step may read what it stores in the padding of `{call.operands[ref].name}`"
            )

"""Instructions that the 32 threads of a warp run together: shuffles and tensor cores."""

import functools
import re

import numpy as np
from gpu.ptx.memory import as_list
from gpu.ptx.threads import TYPES, types_of

_BYTE, _HALF = np.dtype(np.uint8), np.dtype(np.uint16)
_REDUCTIONS = {"add": np.add, "max": np.maximum, "min": np.minimum}
_REDUCTIONS |= {name: getattr(np, f"bitwise_{name}") for name in ("and", "or", "xor")}


def _shuffle(threads, memory, instruction):
    results, value, distance, limit, _ = instruction.operands
    mode, lane = instruction.modifiers[1], threads.ids.astype(np.int32) % 32
    distance, limit = threads.get(distance, "s32") & 31, threads.get(limit, "s32")
    assert (limit == (0 if mode == "up" else 31)).all()
    source = {"up": lane - distance, "down": lane + distance, "bfly": lane ^ distance, "idx": distance}[mode]
    valid = (source >= 0) & (source < 32)
    taken = threads.get(value, "b32")[threads.ids - lane + np.where(valid, source, lane)]
    for result, values in zip(results.split("|"), (taken, valid)):
        threads.put(result, values)


def _reduce(threads, memory, instruction):
    (result, value, members), (_, function, kind) = instruction.operands, instruction.modifiers
    assert (threads.get(members, "s32") == -1).all()
    totals = _REDUCTIONS[function].reduce(threads.get(value, kind).reshape(-1, 32), 1)
    threads.put(result, totals.repeat(32))


def _move_matrices(threads, memory, instruction):
    """Each 8 lanes give the rows of an 8 by 8 matrix, of which every lane holds two neighbours."""
    loads = instruction.name == "ldmatrix"
    registers, address = instruction.operands[:: 1 if loads else -1]
    order = (0, 2, 1) if "trans" in instruction.modifiers else (0, 1, 2)
    rows, warps = threads.address(address).reshape(-1, 4, 8), threads.running[::32] // 32
    for number, register in enumerate(as_list(registers)):
        matrices = threads.get(register, "b32").view(_HALF).reshape(-1, 8, 8).copy()
        if loads:
            matrices[warps] = memory.shared.read(rows[warps, number], _HALF, 8).transpose(order)
            threads.put(register, matrices)
        else:
            memory.shared.write(rows[warps, number], matrices[warps].transpose(order))


def _tiles(threads, registers, kind):
    """For each register and warp, a matrix of 8 rows, of which each lies in 4 lanes."""
    values = [threads.get(register, "b32").view(TYPES[kind]).astype(np.float64) for register in registers]
    return np.reshape(values, (len(registers), threads.count // 32, 8, -1))


def _left(threads, registers, kind):
    tiles = _tiles(threads, registers, kind)
    return np.concatenate([np.concatenate(pair, 1) for pair in zip(tiles[::2], tiles[1::2])], 2)


def _accumulate(threads, results, sources, kind, product):
    """`product` has 16 rows for each warp. Four registers hold each 8 columns."""
    parts = (
        product.reshape(len(product), 2, 8, -1, 4, 2).transpose(3, 1, 5, 0, 2, 4).reshape(len(results), -1)
    )
    totals = [threads.get(source, kind) + part for source, part in zip(sources, parts, strict=True)]
    for result, total in zip(results, totals):
        threads.put(result, total.astype(np.int64) if kind == "s32" else total.astype(TYPES[kind]))


def _multiply(threads, memory, instruction):
    (results, a, b, c), (kind, a_kind, b_kind, _) = instruction.operands, types_of(instruction)
    right = np.concatenate(_tiles(threads, b, b_kind), 2).transpose(0, 2, 1)
    _accumulate(threads, results, c, kind, _left(threads, a, a_kind) @ right)


def _described(descriptor, rows, depth, size, transposed):
    """The address in shared memory of each element of the `rows` by `depth` matrix."""
    start, leading, stride = ((int(descriptor) >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    width = (16, 128, 64, 32)[int(descriptor) >> 62]
    row, step = np.ogrid[:rows, :depth]
    slow, fast = (step, row * size) if transposed else (row, step * size)
    if transposed and width == 16:
        leading, stride = stride, leading
    addresses = start + slow // 8 * stride + slow % 8 * width + fast // width * leading + fast % width
    return addresses ^ (addresses >> 7 & width // 16 - 1) << 4


def _multiply_in_groups(threads, memory, instruction):
    if "mma_async" not in instruction.modifiers:
        return None if "fence" in instruction.modifiers else memory.commit_or_wait(instruction)
    (results, a, b, keeps, *options), (kind, a_kind, b_kind) = instruction.operands, types_of(instruction)
    columns, depth = map(int, re.search(r"m64n(\d+)k(\d+)", instruction.text).groups())
    assert all(scale == "1" for scale in options[:2])
    flips = [False, False, *(flag == "1" for flag in options[2:])]

    def shared(operand, rows, dtype, transposed):
        place = functools.partial(
            _described, rows=rows, depth=depth, size=dtype.itemsize, transposed=transposed
        )
        addresses = np.stack([place(descriptor) for descriptor in threads.get(operand, "b64")[::128]])
        read = lambda: memory.shared.read(addresses, _BYTE, dtype.itemsize)
        data = read()
        memory.defer(instruction, lambda: np.testing.assert_equal(read(), data, "overwritten while in use"))
        return data.view(dtype)[..., 0].astype(np.float64)

    left = _left(threads, a, a_kind) if isinstance(a, list) else shared(a, 64, TYPES[a_kind], flips[-2])
    product = left.reshape(-1, 64, depth) @ shared(b, columns, TYPES[b_kind], flips[-1]).transpose(0, 2, 1)
    sources = results if threads.get(keeps, "pred").all() else ["0"] * len(results)
    return _accumulate(threads, results, sources, kind, product.reshape(-1, 16, columns))


RULES = {
    "shfl": _shuffle,
    "redux": _reduce,
    "ldmatrix": _move_matrices,
    "stmatrix": _move_matrices,
    "mma": _multiply,
    "wgmma": _multiply_in_groups,
}

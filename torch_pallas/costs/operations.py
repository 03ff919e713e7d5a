"""What one operation asks of a core's units. Mosaic emits one instruction for each register, so this counts those."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from jax import lax

from torch_pallas._private import refs
from torch_pallas._private.types import Aval, Equation
from torch_pallas.costs.chips import Chip, Product, Unit
from torch_pallas.costs.registers import LANES, SUBLANES, bits, is_float, is_integer, registers
from torch_pallas.ir.operands import round_up

Counts = dict[Unit, float]

# For each register: instructions of the ALUs, and of the transcendental unit. Any other operation takes one.
_ARITHMETIC: dict[str, tuple[int, int]] = {
    **dict.fromkeys(("exp2", "tanh", "reciprocal"), (0, 1)),
    **dict.fromkeys(("exp", "log", "rsqrt"), (1, 1)),
    **dict.fromkeys(("div", "sqrt", "log1p", "expm1", "rem"), (3, 1)),
    **dict.fromkeys(("sign", "round", "nextafter", "clamp"), (3, 0)),
    **dict.fromkeys(("erf", "erfc", "erf_inv", "atan2", "lgamma", "digamma"), (20, 1)),
    **dict.fromkeys(("sin", "cos", "tan", "threefry2x32", "random_bits"), (100, 0)),
    "logistic": (2, 2),
    "pow": (6, 2),
}
_INTEGER_DIVISION = 16
FREE = frozenset(
    {
        *("squeeze", "expand_dims", "copy", "stop_gradient"),
        *("multiple_of", "max_contiguous", "pvary", "name", "within"),
        *("bitcast", "bitcast_convert_type", "reduce_precision", "random_wrap", "random_unwrap"),
        *("optimization_barrier", "sharding_constraint"),
    }
)
# These only use a register again.
_REPEATS = frozenset({"broadcast_in_dim", "broadcast_to", "repeat", "tile"})
NETWORKS = ("cum", "sort", "top_k")
_NOT_ARITHMETIC = frozenset({"convert_element_type", "select_n", "iota"})
_SCALAR_CYCLES = {"dma_start": 12, "dma_wait": 4, "div": 8, "rem": 8}


@dataclass(frozen=True)
class Demand:
    cycles: Counts = field(default_factory=dict)  # of one core
    flops: float = 0
    matrix_flops: float = 0

    def times(self, factor: float) -> "Demand":
        cycles = {unit: count * factor for unit, count in self.cycles.items()}
        return Demand(cycles, self.flops * factor, self.matrix_flops * factor)


def demand_of(eqn: Equation, chip: Chip) -> Demand:
    """The equation holds no jaxpr."""
    name = eqn.primitive.name
    arrays = [
        a.aval for a in (*eqn.outvars, *eqn.invars) if not refs.is_ref(a.aval) and hasattr(a.aval, "shape")
    ]
    if name in FREE or name in _REPEATS:
        return Demand()
    if name == "dot_general":
        return matrix_product(*product_sizes(eqn), _product_kind(eqn), chip)
    if not any(array.shape for array in arrays):
        return Demand({"scalar": _SCALAR_CYCLES.get(name, chip.cycles["scalar"])})
    if name in refs.ACCESSES:
        return _priced(_access(eqn, chip), chip)
    if name in _MOVES:
        return _priced(_MOVES[name](eqn, eqn.invars[0].aval, arrays[0], chip), chip)
    if name.startswith(("reduce_", "arg")) and "axes" in eqn.params:
        source = eqn.invars[0].aval
        return _priced(
            _reduction(source, eqn.params["axes"], chip), chip, source.size * is_float(source.dtype)
        )
    if name.startswith(NETWORKS):
        source = eqn.invars[0].aval
        return network(
            name, source, source.shape[eqn.params.get("axis", eqn.params.get("dimension", -1))], chip
        )
    result = max(arrays, key=lambda array: array.size)
    return elementwise(name, result, chip, _multiplications(eqn.params["y"]) if name == "integer_pow" else 1)


def _multiplications(power: int) -> int:
    return max(abs(power).bit_length() + abs(power).bit_count() - 2, 1)


def elementwise(name: str, result: Aval, chip: Chip, times: int = 1) -> Demand:
    """Arithmetic is done in 32 bits, whatever the type."""
    alu, transcendental = _ARITHMETIC.get(name, (1, 0))
    if name in ("div", "rem") and is_integer(result.dtype):
        alu, transcendental = _INTEGER_DIVISION, 0
    count = times * registers(result.shape, chip)
    flops = result.size * (is_float(result.dtype) and name not in _NOT_ARITHMETIC)
    return _priced({"alu": alu * count, "transcendental": transcendental * count}, chip, flops)


def network(name: str, source: Aval, length: int, chip: Chip) -> Demand:
    """A running sum or a sort of rows of this length, as rounds of shifts."""
    depth = math.log2(max(length, 2))
    rounds = registers(source.shape, chip) * (depth**2 / 2 if name == "sort" else depth)
    return _priced({"alu": 2 * rounds, "cross_lane": rounds}, chip, source.size * is_float(source.dtype))


def _priced(counts: Counts, chip: Chip, flops: float = 0) -> Demand:
    return Demand(
        {unit: count * chip.cycles[unit] / chip.fit.vector for unit, count in counts.items()}, flops
    )


def product_sizes(eqn: Equation) -> tuple[int, int, int, int]:
    """Return the batch, m, k and n of a `dot_general`."""
    left, right = (atom.aval.shape for atom in eqn.invars[:2])
    (summed, other_summed), (batch, other_batch) = eqn.params["dimension_numbers"]
    return (
        math.prod(left[axis] for axis in batch),
        math.prod(size for axis, size in enumerate(left) if axis not in (*summed, *batch)),
        math.prod(left[axis] for axis in summed),
        math.prod(size for axis, size in enumerate(right) if axis not in (*other_summed, *other_batch)),
    )


def _product_kind(eqn: Equation) -> Product:
    return product_kind([atom.aval.dtype for atom in eqn.invars[:2]], str(eqn.params["precision"]))


def product_kind(dtypes: Sequence[np.dtype], precision: str) -> Product:
    widest = max(map(bits, dtypes))
    if widest > 16 and (lax.Precision.HIGHEST.name in precision or "F32_F32_F32" in precision or widest > 32):
        return "f32_highest"
    if widest > 16:
        return "f32_high" if lax.Precision.HIGH.name in precision or "X3" in precision else "f32"
    if widest == 16:
        return "bf16"
    return "fp8" if not all(map(is_integer, dtypes)) else "int8" if widest == 8 else "int4"


def matrix_product(batch: int, m: int, k: int, n: int, kind: Product, chip: Chip) -> Demand:
    side, flops = chip.matrix_side, 2 * batch * m * k * n
    # A TPU's unit holds a square of the right operand while the left one's rows pass. Loading the next square
    # takes as long as half a square of rows.
    rows = round_up(m, side) if chip.is_gpu else max(round_up(m, SUBLANES), side // 2)
    padded = 2 * batch * rows * round_up(k, side) * round_up(n, side) * chip.passes.get(kind, 1)
    cycles: Counts = {"matrix": padded / chip.sustained_flops * chip.cores * chip.hertz}
    if not chip.is_gpu:
        # The ALUs add up the results of the squares along k.
        cycles["alu"] = batch * registers((m, n), chip) * max(math.ceil(k / side) - 1, 0) * chip.cycles["alu"]
    return Demand(cycles if flops else {}, flops, flops)


def accessed(eqn: Equation) -> Aval:
    """The value that one of `refs.ACCESSES` loads or stores."""
    return (eqn.outvars[0] if eqn.outvars else refs.decode_access(eqn, eqn.invars).value).aval


def _access(eqn: Equation, chip: Chip) -> Counts:
    value, name = accessed(eqn), eqn.primitive.name
    count = registers(value.shape, chip, min(bits(value.dtype), 32))
    return {
        "load": count * (name not in refs.WRITES),
        "store": count * (name not in refs.READS),
        "alu": count * (name in refs.UPDATES),
        # A column is loaded to be spread along the lanes. One that a reduction gives is spread already.
        "cross_lane": count * (name in refs.READS and len(value.shape) > 1 and value.shape[-1] == 1),
    }


def _reduction(source: Aval, axes: Sequence[int], chip: Chip) -> Counts:
    """The ALUs fold the registers into one for each result, which is then folded within itself."""
    rank = len(source.shape)
    left = registers([1 if axis in axes else size for axis, size in enumerate(source.shape)], chip)
    if chip.is_gpu:
        return {"alu": registers(source.shape, chip), "cross_lane": 5 * math.ceil(left)}
    return {
        "alu": registers(source.shape, chip) + 6 * left * (rank - 2 in axes),
        "cross_lane": left * (rank - 1 in axes),
    }


def _reshape(eqn: Equation, source: Aval, result: Aval, chip: Chip) -> Counts:
    if _keeps_lanes(source.shape, result.shape) or chip.is_gpu:
        return {}
    return {"cross_lane": max(registers(array.shape, chip) for array in (source, result))}


def _keeps_lanes(before: Sequence[int], after: Sequence[int]) -> bool:
    """Whether a reshape leaves each element in its lane."""
    return tuple(before[-1:]) == tuple(after[-1:]) or [n for n in before if n > 1] == [
        n for n in after if n > 1
    ]


def _transpose(eqn: Equation, source: Aval, result: Aval, chip: Chip) -> Counts:
    order, rank = tuple(eqn.params["permutation"]), len(source.shape)
    return _shifted(result, chip, lanes=order[-1] != rank - 1, rows=rank > 1 and order[-2] != rank - 2)


def _slice(eqn: Equation, source: Aval, result: Aval, chip: Chip) -> Counts:
    row, lane = [0, *eqn.params["start_indices"]][-2:]
    row_stride, lane_stride = [1, *(eqn.params["strides"] or (1, 1))][-2:]
    return _shifted(
        result, chip, bool(lane % LANES or lane_stride > 1), bool(row % SUBLANES or row_stride > 1)
    )


def _concatenate(eqn: Equation, source: Aval, result: Aval, chip: Chip) -> Counts:
    axis = eqn.params["dimension"] - len(result.shape)
    sizes = [atom.aval.shape[axis] for atom in eqn.invars[:-1]]
    lanes, rows = (
        axis == at and any(size % tile for size in sizes) for at, tile in ((-1, LANES), (-2, SUBLANES))
    )
    return _shifted(result, chip, lanes, rows)


def _roll(eqn: Equation, source: Aval, result: Aval, chip: Chip) -> Counts:
    axis = eqn.params["axis"] % len(source.shape) - len(source.shape)
    return _shifted(result, chip, axis == -1, axis == -2)


def _shuffle(eqn: Equation, source: Aval, result: Aval, chip: Chip) -> Counts:
    return _shifted(result, chip, lanes=True, rows=False)


def _shifted(result: Aval, chip: Chip, lanes: bool, rows: bool) -> Counts:
    """Each register is rotated, and then merged with its neighbour. Whole registers move for nothing."""
    count = registers(result.shape, chip, min(bits(result.dtype), 32))
    return {"cross_lane": count * lanes, "alu": count * (1 if lanes else 2 * rows)}


_MOVES: dict[str, Callable[[Equation, Aval, Aval, Chip], Counts]] = {
    "reshape": _reshape,
    "transpose": _transpose,
    "slice": _slice,
    "concatenate": _concatenate,
    "roll": _roll,
    **dict.fromkeys(("gather", "rev", "pad", "dynamic_slice", "dynamic_update_slice", "split"), _shuffle),
}

"""Evaluate a traced `score_mod` or `mask_mod` in the attention kernel.

A load that depends on the query alone, or the key alone, is made before the kernel, for every position:

    ids[b, q] == ids[b, kv]       a column [batch, 1, queries, 1], a row [batch, 1, 1, keys], and `==` in the kernel

So is a load from a tensor that is as large as its result. Any other is a gather in the kernel. A TPU has none, so there
`table[q - kv]` is looked up for every diagonal beforehand, and any other table is searched an entry at a time.
"""

import functools
import json
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from torch_pallas._private.types import Array, Ref
from torch_pallas.compat import blocks
from torch_pallas.compat.attention.kernel import Place, Term, TileRule
from torch_pallas.compat.attention.tiles import Tiles
from torch_pallas.compat.attention.tracing import POSITIONS, Mod
from torch_pallas.compat.checks import Check
from torch_pallas.ir.window import nearest

Reader = Callable[..., Array]  # a load in the kernel, from the ref of its term, the place, and its indices


def _is_integer(x: Array) -> bool:
    return not jnp.issubdtype(x.dtype, jnp.floating)


def _rounding(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    return lambda x: x if _is_integer(x) else function(x)


_AS_IN_NUMPY = """abs sign remainder fmod floor_divide divide maximum minimum invert exp exp2 expm1 log log2 log10 log1p
    sqrt sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh logaddexp hypot isnan
    isinf isfinite where pow"""
OPERATIONS: dict[str, Callable[..., Array]] = {
    **{name: getattr(jnp, name) for name in _AS_IN_NUMPY.split()},
    **{name: getattr(operator, f"__{name}__") for name in ("add", "sub", "mul", "neg", "and", "or", "xor")},
    **{name: getattr(operator, name) for name in ("lshift", "rshift", "eq", "ne", "lt", "le", "gt", "ge")},
    **{name: _rounding(getattr(jnp, name)) for name in ("floor", "ceil", "trunc", "round")},
    "trunc_divide": lambda x, y: lax.div(*jnp.broadcast_arrays(x, y)) if _is_integer(x) else jnp.trunc(x / y),
    "rsqrt": lax.rsqrt,
    "sigmoid": lax.logistic,
    "erf": lax.erf,
    "erfc": lax.erfc,
    "detach": lax.stop_gradient,
}


class ModStep(NamedTuple):
    name: str
    dtype: str
    operands: tuple[int, ...]  # earlier steps
    value: Any  # a constant, or the number of the tensor that is loaded
    inputs: frozenset[str]  # the function's arguments that it depends on


def steps_of(mod: Mod) -> list[ModStep]:
    steps: list[ModStep] = []
    for name, dtype, *rest in json.loads(mod.steps):
        value = rest.pop(0) if name in ("constant", "load") else None
        own = frozenset({name} & {"score", *POSITIONS})
        steps.append(ModStep(name, dtype, tuple(rest), value, own.union(*(steps[n].inputs for n in rest))))
    return steps


def evaluator(
    steps: Sequence[ModStep], special: Callable[[int, Callable[[int], Array]], Array]
) -> Callable[[int], Array]:
    """Return what computes a step by its number. `special` is given those that are inputs or loads."""

    @functools.cache
    def value(number: int) -> Array:
        step = steps[number]
        if step.name == "constant":
            return jnp.full((), np.asarray(step.value).astype(jnp.dtype(step.dtype)), step.dtype)
        if step.name == "cast":
            return value(step.operands[0]).astype(step.dtype)
        if step.name in OPERATIONS:
            return OPERATIONS[step.name](*map(value, step.operands))
        return special(number, value)

    return value


class Bound:
    """A traced function with the sizes of one call.

    `origin` is the first batch index and head of a shard, for a function that was written for the whole tensors. With
    `clamps`, a tensor that is too short for a position repeats its last entry, and without, it is refused.
    """

    def __init__(
        self, mod: Mod, shape: Sequence[int], origin: Sequence[Array] = (), clamps: bool = False
    ) -> None:
        self.clamps = clamps
        self.steps, self.tensors = steps_of(mod), mod.tensors
        self.sizes, self.origin = dict(zip(POSITIONS, shape)), dict(zip(POSITIONS, origin))
        # A step's value at every position, as [batch, heads, queries, keys] with 1 where it does not vary.
        self.everywhere = evaluator(self.steps, self._outside)

    def _outside(self, number: int, value: Callable[[int], Array]) -> Array:
        step = self.steps[number]
        if step.name == "load":
            return self._indexed(self.tensors[step.value], step.operands)
        shape = [size if name == step.name else 1 for name, size in self.sizes.items()]
        positions = jnp.arange(self.sizes[step.name], dtype=np.int32).reshape(shape)
        return positions + self.origin[step.name] if step.name in self.origin else positions

    def _indexed(self, tensor: Array, indices: Sequence[int]) -> Array:
        """Index the first dimensions, and return [batch, heads, queries, keys, *the others]."""
        names, rest = [self.steps[n].name for n in indices], tensor.shape[len(indices) :]
        is_plain = len({*names} & {*POSITIONS} - {*self.origin}) == len(names)
        short = [name for name, size in zip(names, tensor.shape) if is_plain and size < self.sizes[name]]
        if short and not self.clamps:
            Check("flex_attention").fail(
                f"a tensor of shape {list(tensor.shape)} is read at every {short[0]}, "
                f"and there are {self.sizes[short[0]]}"
            )
        if short or not is_plain:
            found = tensor.at[tuple(map(self.everywhere, indices))].get(mode="clip")
            return found.reshape(*[1] * (4 + len(rest) - found.ndim), *found.shape)
        # Plain positions need no gather.
        order = sorted(range(len(names)), key=lambda dim: POSITIONS.index(names[dim]))
        used = tensor[tuple(slice(self.sizes[name]) for name in names)]
        shape = [size if name in names else 1 for name, size in self.sizes.items()]
        return used.transpose(*order, *range(len(names), tensor.ndim)).reshape(*shape, *rest)

    def is_made_outside(self, number: int) -> bool:
        step = self.steps[number]
        if step.name != "load" or "score" in step.inputs:
            return step.name in self.origin
        size = math.prod(self.sizes[name] for name in step.inputs)
        return not {"query", "key"} <= step.inputs or size <= self.tensors[step.value].size

    def _gathered(self, step: ModStep) -> tuple[Term, Sequence[int], Reader]:
        """Return the tensor as a table for each head, the steps that index it in the kernel, and what reads it."""
        tensor = self.tensors[step.value]
        outer = [dim for dim, n in enumerate(step.operands) if self.steps[n].inputs <= {"batch", "head"}]
        inner = [dim for dim in range(tensor.ndim) if dim not in outer]
        table = self._indexed(tensor.transpose(*outer, *inner), [step.operands[dim] for dim in outer])
        table = table.reshape(*table.shape[:2], 1, -1).astype(_at_least_32_bits(table.dtype))

        def read(ref: Ref, _: Place, *indices: Array) -> Array:
            at = np.int32(0)
            for index, dim in zip(indices, inner):
                own, size = index.astype(np.int32), tensor.shape[dim]
                at = at * size + nearest(own, size)
            if not blocks.tpu():
                return ref[0, at]
            row, places = ref[...], lax.broadcasted_iota(np.int32, ref.shape, 1)
            take = lambda n, found: jnp.where(
                at == n, jnp.where(places == n, row, 0).sum(dtype=row.dtype), found
            )
            return lax.fori_loop(np.int32(0), np.int32(row.size), take, jnp.zeros(at.shape, row.dtype))

        return Term(table, ".."), [step.operands[dim] for dim in inner], read

    def _by_diagonals(self, number: int, tiles: Tiles) -> tuple[Term, Sequence[int], Reader]:
        """The same for a load that depends on `key - query`. Entry `d` is for the difference `d - padded queries`."""
        (queries, keys), width = tiles.padded, tiles.rows + tiles.columns
        along = {"query": jnp.zeros((), np.int32), "key": jnp.arange(-queries, keys, dtype=np.int32)}

        def special(number: int, value: Callable[[int], Array]) -> Array:
            step = self.steps[number]
            if step.name == "load" and step.inputs & {*along}:
                return self.tensors[step.value].at[tuple(map(value, step.operands))].get(mode="clip")
            return along[step.name] if step.name in along else self.everywhere(number)

        def read(ref: Ref, place: Place) -> Array:
            start = place.first_key - place.first_query + (queries - tiles.rows)
            rows = ref[:, pl.ds(pl.multiple_of(start, math.gcd(tiles.rows, tiles.columns)), width)]
            while len(rows) < tiles.rows:  # each row is the one above it, moved a lane to the right
                more = rows[: tiles.rows - len(rows)]
                rows = jnp.concatenate([rows, jnp.roll(more, len(rows), 1)])
            return rows[:, tiles.rows :]

        found = evaluator(self.steps, special)(number)
        found = found.reshape(*[1] * (4 - found.ndim), *found.shape).astype(_at_least_32_bits(found.dtype))
        return Term(found, ".."), (), read

    def _source(self, number: int, tiles: Tiles) -> tuple[Term, Sequence[int], Reader] | None:
        step = self.steps[number]
        if self.is_made_outside(number):
            found = self.everywhere(number)
            is_dense = 1 not in found.shape[2:]
            return Term(found if is_dense else found.astype(_at_least_32_bits(found.dtype))), (), _whole
        if step.name != "load":
            return None
        is_diagonal = blocks.tpu() and _drifts(self.steps)[number] == 0
        return self._by_diagonals(number, tiles) if is_diagonal else self._gathered(step)

    def rule(self, tiles: Tiles, results: Sequence[int] = (-1,)) -> TileRule:
        """The function as the kernel applies it. Several `results` are joined by `and`."""
        steps, terms = self.steps, list[Term]()
        readers: dict[int, tuple[int, Sequence[int], Reader]] = {}

        @functools.cache
        def collect(number: int) -> None:
            if source := self._source(number, tiles):
                readers[number] = len(terms), *source[1:]
                terms.append(source[0])
            for operand in source[1] if source else steps[number].operands:
                collect(operand)

        for result in results:
            collect(result)

        def apply(place: Place, refs: Sequence[Ref], scores: Any) -> Array:
            def special(number: int, value: Callable[[int], Array]) -> Array:
                step = steps[number]
                if number not in readers:
                    return scores if step.name == "score" else getattr(place, step.name)
                term, indices, read = readers[number]
                return read(refs[term], place, *map(value, indices)).astype(step.dtype)

            return functools.reduce(operator.and_, map(evaluator(steps, special), results))

        return TileRule(apply, tuple(terms), may_be_undefined=True)

    @property
    def is_heavy(self) -> bool:
        """Whether it loads a value for each score."""
        return any(step.name == "load" and {"query", "key"} <= step.inputs for step in self.steps)


def _whole(ref: Ref, _: Place) -> Array:
    return ref[...]


def _at_least_32_bits(dtype: np.dtype) -> Any:
    """A TPU pads rows and columns of narrower types to that size anyway."""
    return dtype if dtype.itemsize >= 4 else np.float32 if jnp.issubdtype(dtype, jnp.floating) else np.int32


def _drifts(steps: Sequence[ModStep]) -> list[float]:
    """By how much each step grows when the query and the key both move on by one. NaN where that varies."""
    drifts: list[float] = []
    for step in steps:
        own, constants = (
            [drifts[n] for n in step.operands],
            [steps[n].value for n in step.operands if steps[n].name == "constant"],
        )
        is_whole = step.dtype in ("int32", "int64")
        if not step.operands:
            drift = {"query": 1, "key": 1, "score": math.nan}.get(step.name, 0)
        elif step.name in ("add", "sub", "neg", "cast") and is_whole:
            drift = operator.pos(*own) if step.name == "cast" else getattr(operator, step.name)(*own)
        elif step.name == "mul" and is_whole and constants:
            drift = sum(own) * constants[0]
        elif step.name in ("eq", "ne", "lt", "le", "gt", "ge"):
            drift = 0 if own[0] == own[1] else math.nan
        else:
            drift = math.nan if any(own) else 0
        drifts.append(drift)
    return drifts

"""Run a traced program with NumPy, one operation and one grid step at a time.

Nothing is compiled, so a test can try hundreds of small kernels. Unwritten memory and padding hold NaN, and an access
outside a ref fails. Operations with no rule here are JAX's own.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from torch_pallas._private import jaxprs, kernels, refs
from torch_pallas.ir import regions
from torch_pallas.ir.interpret import environment
from torch_pallas.ir.read import read
from torch_pallas.ir.traits import names

UFUNCS = {
    **{name: getattr(np, name) for name in names("add abs exp exp2 log tanh sin cos sqrt square sign floor")},
    **{"add_any": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative},
    **{"max": np.maximum, "min": np.minimum, "rem": np.fmod, "is_finite": np.isfinite},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert},
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal},
    **{"gt": np.greater, "ge": np.greater_equal, "shift_left": np.left_shift},
    **dict.fromkeys(("copy", "multiple_of", "stage", "pvary"), lambda x: x),
    "div": np.divide,  # the cast of the result rounds a quotient of integers towards zero
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases),
    "one_minus_square": lambda x: 1 - x * x,
}
FOLDS = {"sum": np.sum, "prod": np.prod, "max": np.max, "min": np.min}


def _dot(x, y, *, dimension_numbers, **_):
    left, right = list(range(x.ndim)), list(range(x.ndim, x.ndim + y.ndim))
    for pair in dimension_numbers:
        for a, b in zip(*pair):
            right[b] = a
    free = [label for label in left + right if (label in left) != (label in right)]
    wide = np.float64 if jnp.issubdtype(jnp.result_type(x, y), jnp.floating) else np.int64
    return np.einsum(x.astype(wide), left, y.astype(wide), right, [*dimension_numbers[1][0], *free])


def _broadcast(x, *, shape, broadcast_dimensions, **_):
    sizes = dict(zip(broadcast_dimensions, x.shape))
    return np.broadcast_to(x.reshape([sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _box(x, starts, sizes):
    starts = np.clip(np.array(starts, int), 0, np.subtract(x.shape, sizes))
    return tuple(map(slice, starts, starts + sizes))


def _updated(x, update, *starts, **_):
    x = x.copy()
    x[_box(x, starts, update.shape)] = update
    return x


def _padded(x, fill, *, padding_config):
    for axis, (low, high, gap) in enumerate(padding_config):
        places = low + np.arange(x.shape[axis]) * (gap + 1)
        size = low + max(x.shape[axis] * (gap + 1) - gap, 0) + high
        grown, kept = np.full((size, *np.delete(x.shape, axis)), fill), (places >= 0) & (places < size)
        grown[places[kept]] = np.moveaxis(x, axis, 0)[kept]
        x = np.moveaxis(grown, 0, axis)
    return x


WITH_PARAMETERS = {
    **{
        f"reduce_{name}": lambda x, axes, fold=fold, **_: fold(x, tuple(axes)) for name, fold in FOLDS.items()
    },
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda *parts, dimension: np.concatenate(parts, dimension),
    "convert_element_type": lambda x, **_: x,
    "dot_general": _dot,
    "dynamic_slice": lambda x, *starts, slice_sizes: x[_box(x, starts, slice_sizes)],
    "dynamic_update_slice": _updated,
    "integer_pow": lambda x, y: x**y,
    "iota": lambda shape, dimension, **_: np.indices(shape)[dimension],
    "pad": _padded,
    "reshape": lambda x, new_sizes, dimensions, **_: x.transpose(dimensions or range(x.ndim)).reshape(
        new_sizes
    ),
    "rev": lambda x, dimensions: np.flip(x, dimensions),
    "roll": lambda x, amount, axis, **_: np.roll(x, int(amount), axis),
    "slice": lambda x, start_indices, limit_indices, strides: x[
        tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))
    ],
    "split": lambda x, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "squeeze": lambda x, dimensions: x.squeeze(dimensions),
    "stack": lambda *parts, axis: np.stack(parts, axis),
    "transpose": lambda x, permutation: x.transpose(permutation),
}


def _index(index, size):
    if not isinstance(index, pl.Slice):
        return np.asarray(index)[()]
    start = int(index.start) + size * (index.start < 0)
    assert 0 <= start <= size - 1 - (index.size - 1) * index.stride, f"{index} is outside {size} elements"
    return slice(start, start + (index.size - 1) * index.stride + 1, index.stride)


class Eager:
    """With `in_doubles`, every float32 is a float64. `frozen` gives the results of `stop_gradient`, in order."""

    def __init__(self, in_doubles=False, frozen=None, wraps=False):
        self.in_doubles, self.frozen, self.stopped = in_doubles, frozen and iter(frozen), []
        self.ids = self.grid = ()
        self.wraps = wraps  # whether a negative block index counts from the end, and is no fault

    def __call__(self, program, *args):
        with np.errstate(all="ignore"):
            return self.run(program.jaxpr, [self.typed(x, aval) for x, aval in zip(args, program.in_avals)])

    def typed(self, x, aval):
        if jaxprs.is_key(aval.dtype):
            return x
        dtype = np.float64 if self.in_doubles and aval.dtype == np.float32 else aval.dtype
        return np.asarray(x).astype(dtype, copy=False)

    def blank(self, shape, aval):
        is_float = jnp.issubdtype(aval.dtype, jnp.floating)
        return self.typed(np.full(shape, np.nan if is_float else -12345), aval)

    def run(self, jaxpr, args):
        env, value = environment(jaxpr, args)
        for eqn in jaxprs.opened(jaxpr).eqns:
            results = self.apply(eqn, [self.typed(value(atom), atom.aval) for atom in eqn.invars])
            for var, result in zip(eqn.outvars, results, strict=True):
                env[var] = self.typed(result, var.aval)
        return [self.typed(value(atom), atom.aval) for atom in jaxprs.opened(jaxpr).outvars]

    def apply(self, eqn, args):
        name = eqn.primitive.name
        if name in regions.CALLS:
            return self.run(regions.callee(eqn), args)
        if name in ("get", "swap", "addupdate"):
            return self.access(eqn, refs.decode_access(eqn, args))
        if name in ("masked_load", "masked_swap"):
            return self.masked(eqn, refs.decode_access(eqn, args))
        if name == "broadcast_to":
            return [np.broadcast_to(args[0], eqn.outvars[0].aval.shape)]
        if rule := getattr(self, f"on_{name}", None):
            return rule(eqn, *args)
        if name in UFUNCS:
            return [UFUNCS[name](*args)]
        if name in WITH_PARAMETERS:
            result = WITH_PARAMETERS[name](*args, **eqn.params)
            return result if eqn.primitive.multiple_results else [result]
        if name.startswith("scatter"):  # whose function is traced for the types as they were
            return jaxprs.bind(eqn, *(x.astype(atom.aval.dtype) for x, atom in zip(args, eqn.invars)))
        with jaxprs.x64(self.in_doubles):
            return jaxprs.bind(eqn, *args)

    def access(self, eqn, access):
        ref, index = access.ref, ...
        for indexer in access.transforms:
            ref = ref[index]
            index = (*map(_index, indexer.indices, ref.shape), ...)
        old = ref[index].copy()
        if eqn.primitive.name == "swap":
            ref[index] = access.value
        elif eqn.primitive.name == "addupdate":
            np.add.at(ref, index, access.value)
        return [old] * len(eqn.outvars)

    def masked(self, eqn, access):
        """Only the elements that the mask leaves may be looked at, and they must be inside the ref."""
        ref, shape = access.ref, eqn.outvars[0].aval.shape
        *views, indexer = access.transforms or [refs.Indexer.from_indices_shape(..., ref.shape)]
        for view in views:
            ref = ref[(*map(_index, view.indices, ref.shape), ...)]
        arrays = len(indexer.int_indexer_shape)
        assert not arrays or not any(isinstance(index, pl.Slice) for index in indexer.indices)
        along, mask = iter(np.indices(shape)), np.broadcast_to(access.mask, shape)
        places = [i.start + i.stride * next(along) if isinstance(i, pl.Slice) else i for i in indexer.indices]
        places = tuple(np.broadcast_to(at, shape)[mask] for at in places)
        other = access.other if access.value is None else access.value
        old = (
            self.blank(shape, eqn.outvars[0].aval) if other is None else np.broadcast_to(other, shape).copy()
        )
        stored, old[mask] = old[mask], ref[places]
        if access.value is not None:
            ref[places] = stored
        return [old]

    def on_stop_gradient(self, eqn, x):
        self.stopped.append(next(self.frozen) if self.frozen else x)
        return self.stopped[-1:]

    def on_bitcast_convert_type(self, eqn, x):
        is_as_wide = x.itemsize == eqn.outvars[0].aval.dtype.itemsize and x.shape == eqn.outvars[0].aval.shape
        return [x.view(eqn.outvars[0].aval.dtype)] if is_as_wide else jaxprs.bind(eqn, x)

    def on_shift_right_arithmetic(self, eqn, x, amount):
        return [x.astype(f"i{x.itemsize}") >> amount]

    def on_program_id(self, eqn):
        return [self.ids[eqn.params["axis"]]]

    def on_num_programs(self, eqn):
        return [self.grid[eqn.params["axis"]]]

    def on_cond(self, eqn, which, *args):
        return self.run(eqn.params["branches"][int(which)], args)

    def on_while(self, eqn, *args):
        loop = regions.Loop(eqn)
        tested, fixed, carry, _ = loop.split(args)
        while np.any(going := self.run(loop.test.jaxpr, [*tested, *carry])[0]):
            results = self.run(loop.body.jaxpr, [*fixed, *carry])
            carry = [np.where(going.T, new.T, old.T).T for new, old in zip(results, carry)]
        return carry

    def on_scan(self, eqn, *args):
        loop = regions.Loop(eqn)
        _, fixed, carry, rows = loop.split(args)
        stacked = [self.blank(var.aval.shape, var.aval) for var in eqn.outvars[len(carry) :]]
        for n in range(loop.length)[:: -1 if loop.reverse else 1]:
            results = self.run(loop.body.jaxpr, [*fixed, *carry, *(x[n] for x in rows)])
            carry = results[: len(carry)]
            for x, row in zip(stacked, results[len(carry) :]):
                x[n] = row
        return [*carry, *stacked]

    def on_run_scoped(self, eqn, *args):
        scoped = [self.blank(var.aval.shape, var.aval) for var in refs.allocated_by(eqn)]
        return self.run(eqn.params["jaxpr"], [*args, *scoped])

    def on_pallas_call(self, eqn, *args):
        call, given = read(eqn), iter(args)
        self.grid = [int(next(given)) if size is None else size for size in call.grid]
        arrays = [x.copy() for x in given]
        donors = {result: arrays[source] for source, result in call.aliases}
        arrays += [
            donors[n].copy() if n in donors else self.blank(o.shape, o) for n, o in enumerate(call.outputs)
        ]
        scratch = [self.blank(var.aval.shape, var.aval) for var in call.jaxpr.invars[len(arrays) :]]
        inside = {}
        for ref in call.blocked:
            operand = call.operands[ref]
            lows = [getattr(dim, "padding", [0])[0] for dim in operand.block]
            inside[ref] = (*(slice(low, low + n) for low, n in zip(lows, operand.shape)), ...)
            whole = self.blank(list(map(sum, zip(lows, operand.shape, operand.block_shape))), operand)
            whole[inside[ref]] = arrays[ref]
            arrays[ref] = whole
        tables = arrays[: len(call.prefetch)]
        for self.ids in itertools.product(*map(range, self.grid)):  # noqa: B020
            for result, source in call.donors.items() if kernels.ALIASES_SEE_WRITES else ():
                arrays[source][inside[source]] = arrays[result][inside[result]]
            blocks = map(functools.partial(self.block, call, tables, arrays), call.blocked)
            self.run(call.jaxpr, [*tables, *blocks, *scratch])
        return [arrays[ref][inside[ref]] for ref in range(call.first_output, len(arrays))]

    def block(self, call, tables, arrays, ref):
        operand, index = call.operands[ref], []
        numbers = self.run(call.index_map_jaxpr(ref), [*self.ids, *tables])
        for dim, (number, size) in enumerate(zip(map(int, numbers), operand.block_shape)):
            number += operand.index_limit(dim) * (self.wraps and number < 0)
            assert 0 <= number < operand.index_limit(dim), f"{operand.name} has no block {number}"
            start = number if isinstance(operand.block[dim], pl.Element) else number * size
            index.append(
                number if isinstance(operand.block[dim], pl.Squeezed) else slice(start, start + size)
            )
        return arrays[ref][(*index, ...)]


def spec(block=None, index=None):
    """`index` is an index map, or names for each dimension the grid axis (i, j, k) that moves it, or 0."""
    if isinstance(index, str):
        return pl.BlockSpec(block, lambda *ids: tuple(0 if a == "0" else ids["ijk".index(a)] for a in index))
    return pl.BlockSpec(block, index)


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


def drawn(avals, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.uniform(-1, 1, aval.shape).astype(aval.dtype) for aval in avals]

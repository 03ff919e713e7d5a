"""A model of where Mosaic puts a value in its vector registers.

Mosaic cannot change every layout into every other, so whether an operation compiles can depend on how its
operands were made.
"""

import enum
import math
from dataclasses import dataclass, replace

import jax

from torch_pallas._private import refs
from torch_pallas.ir.traits import ELEMENTWISE, REDUCTIONS, RESHAPES
from torch_pallas.rewrites.tpu.chip import LANES, SUBLANES, bits
from torch_pallas.rewrites.values import Site, Tracked, fact

Shape = tuple[int, ...]
Offset = int | None  # None: the value repeats along that side of the register
UNKNOWN = -1


class Form(enum.Enum):
    MATRIX = "the last two axes run down the sublanes and along the lanes"
    ROW = "the last axis runs along the lanes of one sublane"
    COLUMN = "the last axis runs down the sublanes of one lane"

    def sides(self, shape: Shape) -> Shape:
        """Return how many sublanes and lanes one slab of an array covers."""
        return shape[-2:] if self is Form.MATRIX else (1, shape[-1]) if self is Form.ROW else (shape[-1], 1)


@dataclass(frozen=True)
class Layout:
    form: Form
    offsets: tuple[Offset, Offset] = (0, 0)
    thin: bool = False  # a register may hold consecutive pieces of one row, as a vector's load leaves it

    @property
    def is_splat(self) -> bool:
        return self.offsets == (None, None)


def plain(shape: Shape) -> Layout:
    return Layout(Form.MATRIX if len(shape) > 1 else Form.ROW)


def forms(shape: Shape) -> list[Form]:
    """The forms that Mosaic tries for the result of a reshape, in order."""
    return list(Form)[len(shape) < 2 :]


def only_reshapes(site: Site | None) -> bool:
    if site is None or site.name not in RESHAPES or (site.name == "reshape" and site.params["dimensions"]):
        return False
    return bool(site.first.shape and site.out.shape) and math.prod(site.first.shape) == site.out.size


def source(value: Tracked) -> Tracked:
    """Return what `value` is a reshape of. Mosaic merges a chain of reshapes into one."""
    while value.maker is not None and only_reshapes(value.maker):
        value = value.maker.first
    return value


def expanded_shape(site: Site) -> Shape:
    """Return the shape that a reshape, or the first half of a broadcast, gives its operand."""
    if site.name != "broadcast_in_dim":
        return tuple(site.out.shape)
    sizes = dict(zip(site.params["broadcast_dimensions"], site.first.shape))
    return tuple(sizes.get(axis, 1) for axis in range(site.out.ndim))


def reshaped(value: Tracked, shape: Shape) -> Layout:
    value = source(value)
    old = layout(value)
    if value.shape == shape:
        return old
    sides = old.form.sides(value.shape)
    for form in forms(shape):
        if form.sides(shape) == sides:
            return replace(old, form=form)
    for form in forms(shape):
        if form.sides(shape)[1] == sides[1]:
            return Layout(
                form, (0, old.offsets[1]), bool(form.sides(shape)[0] % SUBLANES or sides[0] % SUBLANES)
            )
    return Layout(plain(shape).form, (0, None) if shape[-1] == 1 else (0, 0))


def _broadcast(old: Layout, before: Shape, after: Shape) -> Layout:
    grown = [a != b for a, b in zip(old.form.sides(before), old.form.sides(after))]
    return replace(old, offsets=(None if grown[0] else old.offsets[0], None if grown[1] else old.offsets[1]))


def _joined(first: Offset, second: Offset) -> Offset:
    return second if first is None else first if second in (None, first) else UNKNOWN


def _elementwise(site: Site) -> Layout:
    shape = site.out.shape
    candidates = [_broadcast(layout(v), v.shape, shape) for v in site.inputs if v.shape]
    candidates = [each for each in candidates if not each.is_splat] or candidates
    result = candidates[0]
    for each in candidates[1:]:
        if each.form is result.form:
            rows, lanes = map(_joined, result.offsets, each.offsets)
            result = replace(result, offsets=(rows, lanes))
    return replace(result, thin=any(each.thin for each in candidates))


def _moved(old: Layout, starts: Shape, dtype: object) -> Layout:
    rows, lanes = (
        offset if offset in (None, UNKNOWN) else UNKNOWN if start < 0 else ((offset or 0) + start) % size
        for offset, start, size in zip(
            old.offsets, _tiled(old.form, starts), (SUBLANES * 32 // bits(dtype), LANES)
        )
    )
    return replace(old, offsets=(rows, lanes))


def _tiled(form: Form, starts: Shape) -> Shape:
    return starts[-2:] if form is Form.MATRIX else (0, starts[-1]) if form is Form.ROW else (starts[-1], 0)


def _reduced(site: Site) -> Layout:
    old, rank, axes = layout(site.first), len(site.first.shape), site.params["axes"]
    if old.form is Form.MATRIX and rank - 1 in axes and rank - 2 not in axes:
        return Layout(Form.COLUMN, (old.offsets[0], None))
    if old.form is Form.MATRIX and rank - 2 in axes and rank - 1 not in axes:
        return Layout(Form.ROW, (None, old.offsets[1]))
    return Layout(Form.COLUMN, (0, None)) if rank - 1 in axes else old


def _loaded(site: Site) -> Layout:
    access = refs.decode_access(site.eqn, site.inputs)
    indices = getattr(access.transforms[-1], "indices", ()) if access.transforms else ()
    shape = tuple(getattr(index, "size", 1) for index in indices) or site.out.shape
    starts = [getattr(index, "start", index) for index in indices]
    starts = [start.array if isinstance(start, Tracked) else start for start in starts] or [0] * len(shape)
    sliced = _moved(plain(shape), tuple(int(s) if _is_literal(s) else 0 for s in starts), site.out.dtype)
    if len(shape) > 1 and shape[-2] == 1 and shape[-1] <= LANES and bits(site.out.dtype) == 32:
        sliced = replace(sliced, offsets=(None, sliced.offsets[1]))
    sliced = replace(sliced, thin=len(shape) == 1 or shape[-2] < SUBLANES)
    loaded = Tracked(site.out.update(shape=shape), facts={layout.__wrapped__: sliced})  # type: ignore[attr-defined]
    return reshaped(loaded, site.out.shape)


def _is_literal(start: object) -> bool:
    return start is not None and not isinstance(start, jax.core.Tracer)


def _joined_along(site: Site, axis: int) -> Layout:
    old, rank = layout(site.first), site.out.ndim
    rows, lanes = (offset or 0 for offset in old.offsets)
    if axis < rank - 2:
        return replace(old, offsets=(rows, lanes))
    return replace(
        plain(site.out.shape), offsets=(rows, 0) if axis == rank - 1 else (0, lanes), thin=rank == 1
    )


def _rolled(site: Site) -> Layout:
    shape, axis = site.out.shape, site.params["axis"]
    ragged = [axis == len(shape) - k and shape[axis] % size for k, size in ((2, SUBLANES), (1, LANES))]
    return replace(plain(shape), offsets=(UNKNOWN if ragged[0] else 0, UNKNOWN if ragged[1] else 0))


@fact
def layout(value: Tracked) -> Layout:
    site, shape = value.maker, value.shape
    if not shape:
        return Layout(Form.ROW, (None, None))
    if site is None:
        return plain(shape) if value.inside is None else layout(value.inside)
    name, params = site.name, site.params
    if site.inputs and (name in RESHAPES or name in ELEMENTWISE) and not any(v.shape for v in site.inputs):
        return replace(plain(shape), offsets=(None, None))
    if name in RESHAPES:
        middle = expanded_shape(site)
        return _broadcast(reshaped(site.first, middle), middle, shape)
    if name in ELEMENTWISE:
        return _elementwise(site)
    if name in REDUCTIONS or name in ("argmax", "argmin"):
        return _reduced(site)
    if name == "slice":
        return _moved(layout(site.first), tuple(params["start_indices"]), value.dtype)
    if name == "split":
        start = UNKNOWN if any(size % LANES for size in params["sizes"][:-1]) else 0
        return _moved(
            layout(site.first), tuple(start * (a == params["axis"]) for a in range(len(shape))), value.dtype
        )
    if name == "concatenate":
        return _joined_along(site, params["dimension"])
    if name == "roll":
        return _rolled(site)
    if name == "get":
        return _loaded(site)
    if name == "iota":
        axis = params["dimension"] - len(shape)
        return replace(plain(shape), offsets=(0 if axis == -2 else None, 0 if axis == -1 else None))
    if name == "transpose" and params["permutation"][-2:] == (len(shape) - 2, len(shape) - 1):
        return layout(site.first)
    if name == "dot_general":
        (_, contracted), (_, batch) = params["dimension_numbers"]
        if len(site.inputs[1].shape) == len(contracted) + len(batch):
            return Layout(Form.COLUMN, (0, None))
    if name in ("gather", "unstack"):
        return Layout(
            Form.COLUMN if name == "unstack" and params["axis"] == len(shape) else plain(shape).form
        )
    return plain(shape)


def is_column(value: Tracked) -> bool:
    return layout(value).form is Form.COLUMN and value.shape[-1] > 1

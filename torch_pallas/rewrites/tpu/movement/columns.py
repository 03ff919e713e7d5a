"""Values whose last axis runs down the sublanes, as the result of `x.sum(-1)` does.

v3 and v4 cannot turn such a column into a row except by a transpose, and early libtpu releases fail on a few
other uses. A column that only meets other columns and then regains its axis stays as it is.
"""

from typing import Any

from torch_pallas._private import refs
from torch_pallas._private.types import Array, Ref
from torch_pallas.ir.regions import TRANSPARENT
from torch_pallas.ir.traits import ELEMENTWISE, REDUCTIONS, RESHAPES
from torch_pallas.rewrites.rules import Table
from torch_pallas.rewrites.tpu.chip import SUBLANES, is_packed
from torch_pallas.rewrites.tpu.moves import lay_flat, settle
from torch_pallas.rewrites.tpu.vector_layout import Form, is_column, layout, reshaped
from torch_pallas.rewrites.values import Site, Tracked

RULES = Table()


def stored_shape(site: Site) -> tuple[int, ...]:
    """Return the shape of a store's window, with the axes that its indices drop."""
    transforms = refs.decode_access(site.eqn, site.inputs).transforms
    indices = getattr(transforms[-1], "indices", ()) if transforms else ()
    sizes = [getattr(index, "size", 1) for index in indices]
    return tuple(sizes) if all(isinstance(size, int) for size in sizes) and sizes else site.out.shape


def _store_fails(site: Site) -> bool:
    ref, value = site.inputs[:2]
    if not site.chip.early or not value.shape or len(ref.shape) < 3 or ref.shape[-2] >= SUBLANES:
        return False
    return reshaped(value, stored_shape(site)).offsets[0] not in (0, None)


@RULES.rule("swap", "of a realigned value", "this libtpu cannot shift it into a short tile", _store_fails)
def _realigned_store(site: Site, ref: Ref, x: Array, *indices: Array) -> Any:
    return site.bind(ref, settle(x[None])[0], *indices)


def _is_folded(value: Tracked) -> bool:
    return len(value.shape) > 1 and value.shape[-2] > 1 and layout(value).form is not Form.MATRIX


def _join_fails(site: Site) -> bool:
    """Early libtpu releases take slabs that each hold one repeated row for a matrix that repeats a row."""
    if not site.chip.early or not any(map(_is_folded, site.inputs)):
        return False
    repeats = [v for v in site.inputs if v.shape and None in layout(v).offsets]
    return any(layout(v).is_splat if _is_folded(v) else not layout(v).is_splat for v in repeats)


@RULES.rule(ELEMENTWISE, "of realigned operands", "this libtpu cannot join their layouts", _join_fails)
def _realigned_operands(site: Site, *args: Any) -> Any:
    pairs = zip(args, site.inputs)
    return site.bind(*(settle(lay_flat(x) if is_column(v) else x) if _is_folded(v) else x for x, v in pairs))


def _is_in_the_way(site: Site, value: Tracked) -> bool:
    chip, name = site.chip, site.name
    if not is_column(value):
        return False
    if name in RESHAPES:
        return False
    if name == "slice":
        return chip.early and len(value.shape) > 1
    if name in ELEMENTWISE:
        if name == "convert_element_type" and is_packed(site.out.dtype):
            return site.rewriting or not chip.gathers_sublanes
        others = [v for v in site.inputs if v.shape and not is_column(v) and not layout(v).is_splat]
        # A loop's carry could take either form, and Mosaic must find the same one at both ends of the loop.
        return any(
            other.maker is None or is_packed(value.dtype) or not chip.gathers_sublanes for other in others
        )
    if name == "swap":
        stays = value.shape == site.out.shape and reshaped(value, stored_shape(site)).form is not Form.COLUMN
        return not stays and (is_packed(value.dtype) or not chip.gathers_sublanes)
    return name in REDUCTIONS or is_packed(value.dtype) or not chip.gathers_sublanes


def _meets_a_column(site: Site) -> bool:
    if site.chip.gathers_sublanes and not site.chip.early:
        return False
    return site.name not in TRANSPARENT and any(_is_in_the_way(site, value) for value in site.inputs)


@RULES.rule(
    None,
    "after a transpose",
    "the operand lies down the sublanes and is needed along the lanes",
    _meets_a_column,
)
def _transposed_first(site: Site, *args: Any) -> Any:
    return site.bind(*(lay_flat(x) if is_column(v) else x for x, v in zip(args, site.inputs)))

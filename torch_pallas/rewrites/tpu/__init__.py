"""Rewrite the operations in a kernel's body that Mosaic or libtpu would reject."""

from typing import Any

from torch_pallas._private import mosaic_rules, refs
from torch_pallas.ir.record import Call
from torch_pallas.rewrites.engine import Table, apply_rules, refuse
from torch_pallas.rewrites.tpu import (
    algebra,
    columns,
    dots,
    dtypes,
    elementwise,
    gathers,
    interleaving,
    keys,
    reductions,
    regions,
    scans,
    scatters,
    shapes,
    slices,
    sorting,
    stencils,
    transposes,
    windows,
)
from torch_pallas.rewrites.tpu.chip import NO_RULE, Chip, lacks_rule
from torch_pallas.rewrites.tpu.float16 import without_float16
from torch_pallas.rewrites.values import Site
from torch_pallas.targets import TpuTarget

__all__ = ["rewrite"]

_LAST = Table()


# The layout repairs see to the accesses that Mosaic lacks.
@_LAST.rule(None, "refused", NO_RULE, lambda site: lacks_rule(site) and site.name not in refs.ACCESSES)
def _refuse(site: Site, *args: Any) -> Any:
    raise refuse(site, f"{NO_RULE}, and there is no rewrite")


# Operations that vanish as a whole come first, then types, then layouts.
RULES = [
    *slices.EMPTY,
    *keys.RULES,
    *scans.RULES,
    *regions.RULES,
    *gathers.RULES,
    *scatters.RULES,
    *stencils.RULES,
    *algebra.RULES,
    *dots.RULES,
    *columns.RULES,
    *windows.RULES,
    *sorting.RULES,
    *dtypes.RULES,
    *elementwise.RULES,
    *reductions.RULES,
    *slices.RULES,
    *interleaving.RULES,
    *shapes.RULES,
    *transposes.RULES,
    *_LAST,
]


def rewrite(call: Call, target: TpuTarget) -> Call:
    """Return `call` with operations that `target` has, or `call` itself if it needs no rewrite."""
    return apply_rules(without_float16(call), RULES, Chip(target, mosaic_rules.is_early_stack()))

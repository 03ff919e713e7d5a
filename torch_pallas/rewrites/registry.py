"""Every rewrite, for every target, in the order in which they are tried."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch_pallas._private import mosaic_rules, refs
from torch_pallas._private.types import Equation
from torch_pallas.ir.liveness import without_dead_code
from torch_pallas.ir.record import Call
from torch_pallas.rewrites.engine import apply_rules, finder, refuse
from torch_pallas.rewrites.portable import numbers, ragged_dot, stencils, triangular
from torch_pallas.rewrites.portable import reductions as portable_reductions
from torch_pallas.rewrites.portable import shapes as portable_shapes
from torch_pallas.rewrites.portable import sorting as portable_sorting
from torch_pallas.rewrites.rules import NO_RULE, Rule, Table
from torch_pallas.rewrites.tpu import carries, prints, scans
from torch_pallas.rewrites.tpu.arithmetic import (
    dots,
    dtypes,
    elementwise,
    keys,
    reductions,
    sorting,
)
from torch_pallas.rewrites.tpu.arithmetic.float16 import without_float16
from torch_pallas.rewrites.tpu.chip import Chip, lacks_rule
from torch_pallas.rewrites.tpu.choices import Choices
from torch_pallas.rewrites.tpu.faster import erfc, networks, planes, strides
from torch_pallas.rewrites.tpu.movement import (
    broadcast_rows,
    columns,
    dynamic_slices,
    gathers,
    interleaving,
    reshapes,
    scatters,
    slices,
    transposes,
)
from torch_pallas.rewrites.values import Site, Tracked
from torch_pallas.targets import Target, TpuTarget

_LAST = Table()


# The layout repairs see to the accesses that Mosaic lacks.
@_LAST.rule(None, "refused", NO_RULE, lambda site: lacks_rule(site) and site.name not in refs.ACCESSES)
def _refuse(site: Site, *args: Any) -> Any:
    raise refuse(site, f"{NO_RULE}, and there is no rewrite")


_TABLES = [
    prints.RULES,
    slices.EMPTY,
    # The ways that `optimize=True` has taken come first,
    *(erfc.RULES, networks.RULES, planes.RULES, strides.RULES),
    # then operations that vanish as a whole,
    *(keys.RULES, scans.RULES, carries.RULES, gathers.RULES, scatters.RULES, stencils.RULES),
    *(triangular.RULES, ragged_dot.RULES, dots.RULES, columns.RULES, dynamic_slices.RULES, sorting.RULES),
    # then types,
    *(dtypes.RULES, elementwise.RULES, reductions.RULES),
    # then layouts,
    *(slices.RULES, broadcast_rows.RULES, interleaving.RULES, reshapes.RULES, transposes.RULES),
    # and then what a target has no better way for.
    *(
        numbers.RULES,
        portable_reductions.RULES,
        portable_shapes.RULES,
        portable_sorting.RULES,
    ),
    _LAST,
]


def rules_for(family: str) -> list[Rule]:
    return [rule for table in _TABLES for rule in table if family in rule.families]


def rewrite_for_tpu(call: Call, target: TpuTarget, choices: Choices | None = None) -> Call:
    """Return `call` with operations that `target` has, or `call` itself if it needs no rewrite."""
    chip = Chip(target, mosaic_rules.is_early_stack(), choices or Choices())
    rewritten = apply_rules(without_float16(call, chip.choices), rules_for("tpu"), chip)
    # Other repairs must not serve a load that a chosen way has made needless.
    return without_dead_code(rewritten) if chip.choices.taken and rewritten is not call else rewritten


@dataclass(frozen=True)
class _OwnCode:
    """Describes a GPU or a CPU to the rules. We generate the code for those ourselves."""

    target: Target

    def lacks(self, eqn: Equation) -> bool:
        """Always true, since a decomposition is requested only for operations that the code generator lacks."""
        return True


_find_for_gpu = finder(rules_for("gpu"))


def decomposition_for(eqn: Equation, target: Target) -> Callable[..., Any] | None:
    """Return a JAX function of the operands that computes what `eqn` does with simpler operations."""
    site = Site(eqn, tuple(Tracked(atom.aval) for atom in eqn.invars), _OwnCode(target))
    rule = _find_for_gpu(site)
    return None if rule is None else functools.partial(rule.expand, site)

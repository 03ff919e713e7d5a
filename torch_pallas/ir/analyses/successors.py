"""Which results of a program are one of its inputs with some elements replaced.

new = pallas_call(..., input_output_aliases={1: 0})(rows, cache.reshape(-1, 128))       new succeeds cache
"""

from collections.abc import Sequence

from torch_pallas._private import jaxprs
from torch_pallas._private.types import Jaxpr
from torch_pallas.ir.flow import NONE, Dependence, Labels
from torch_pallas.ir.walk import Visit, walk

_VIEWS = frozenset(
    {"reshape", "squeeze", "broadcast_in_dim", "transpose", "slice", "pad", "copy", "sharding_constraint"}
    | {"bitcast_convert_type", "convert_element_type", "stop_gradient", "layout_constraint"}
)


def _updated(labels: Labels) -> Labels:
    return frozenset((label[0], True) for label in labels if isinstance(label, tuple))


class _Lineage(Dependence):
    """Labels each value with the input that it derives from, and with whether it has been written to since."""

    def decides(self, visit: Visit[Labels], condition: Labels) -> Labels:
        return NONE

    def transfer(self, visit: Visit[Labels]) -> Sequence[Labels]:
        if visit.name == "dynamic_update_slice" or visit.name.startswith("scatter"):
            return [_updated(visit.args[0])]
        return [visit.args[0]] if visit.name in _VIEWS else self.unknowns(visit)

    def other(self, visit: Visit[Labels]) -> Sequence[Labels]:
        params, count = visit.eqn.params, len(visit.eqn.outvars)
        if visit.name == "run_state" and len(visit.args) == count:
            return list(map(_updated, visit.args))
        if "input_output_aliases" not in params:
            return super().other(visit)
        given = visit.args[getattr(params.get("grid_mapping"), "num_dynamic_grid_bounds", 0) :]
        sources = {result: source for source, result in dict(params["input_output_aliases"]).items()}
        return [_updated(given[sources[n]]) if n in sources else NONE for n in range(count)]


def updated_inputs(jaxpr: Jaxpr) -> list[set[int]]:
    """Return, for each result, the positions of the inputs that it is an update of."""
    given = {var: frozenset({(n, False)}) for n, var in enumerate(jaxprs.opened(jaxpr).invars)}
    results = walk(jaxpr, _Lineage(), given).results
    return [{n for n in range(len(given)) if (n, True) in labels} for labels in results]

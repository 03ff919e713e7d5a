"""Prove that steps give the same totals whether a dimension of their blocks is taken at once or in pieces.

    total[...] += a[...] @ b[...]           the term is a part: it is folded from the dimension

`totals.py` shows that the steps only join terms to their totals. Here each term must be a part, which may be scaled,
reshaped and joined to other parts on its way. Any other use of a part would show where the dimension was cut.
"""

from collections.abc import Mapping, Sequence

import jax.numpy as jnp

from torch_pallas._private import jaxprs
from torch_pallas._private.types import Atom, Equation, Var
from torch_pallas.ir.effects import written_by
from torch_pallas.ir.regions import Loop, Region, regions
from torch_pallas.ir.traits import ELEMENTWISE, JOINS, RESHAPES, overflows_early
from torch_pallas.ir.walk import Domain, Visit, walk
from torch_pallas.schedule.dimensions import FOLDS
from torch_pallas.schedule.edges import Edges
from torch_pallas.schedule.ops import Illegal, require
from torch_pallas.schedule.totals import NoTotal, Question, Totals, totals_of

# A fact is the combine of a part, or one of these. A step is a scalar that depends on the index along the axis.
_PLAIN, _STEP = "plain", "step"


def totals_between(edges: Edges, shared: Sequence[Var]) -> Totals:
    """Return the totals among `shared`: all of them that are written between the edges. Else raise `Illegal`."""
    middle = jaxprs.part(edges.body.invars, edges.middle, ())
    try:
        return totals_of(Question(middle, [var for var in shared if var in written_by(middle.eqns)]))
    except NoTotal as error:
        raise Illegal(f"a ref that the steps share {error.what}") from None


def check_cuts_do_not_show(
    edges: Edges, totals: Totals, axes: Mapping[Var, int], axis: int | None
) -> list[Atom]:
    """`axes` holds the variables that have the dimension. With `axis`, each piece is a step along that.

    Return the indices of the outermost branches that depend on the step. They must not tell the pieces apart.
    """
    parts = _Parts(totals, axes, axis, jaxprs.used_by(edges.middle))
    walk(jaxprs.part(edges.body.invars, edges.middle, ()), parts)
    return parts.tests


class _Parts(Domain[str]):
    def __init__(
        self, totals: Totals, axes: Mapping[Var, int], axis: int | None, outermost: set[Var]
    ) -> None:
        self.totals, self.axes, self.axis, self.outermost = totals, axes, axis, outermost
        self.tests: list[Atom] = []

    def unknown(self, var: Atom) -> str:
        return _PLAIN

    def _is_wide(self, atom: Atom) -> bool:
        return jaxprs.is_among(atom, self.axes)

    def transfer(self, visit: Visit[str]) -> Sequence[str]:
        eqn, args = visit.eqn, visit.args
        is_wide = any(map(self._is_wide, eqn.outvars))
        if visit.name == "program_id" and eqn.params["axis"] == self.axis:
            return [_STEP]
        if (position := self.totals.terms.get(id(eqn))) is not None:
            expected = [JOINS.get(visit.name, "add") if n == position else _PLAIN for n in range(len(args))]
            require(args == expected, "a term of a total is not folded from the dimension")
        elif set(args) - {_PLAIN, _STEP}:
            require(_STEP not in args and not is_wide, "a result for one piece is spread over the dimension")
            return [_combined(eqn, args)]
        elif _STEP in args:
            is_spread = visit.name in ELEMENTWISE or (visit.name == "broadcast_in_dim" and is_wide)
            require(
                is_spread and (is_wide or not eqn.outvars[0].aval.shape), "the program id is more than a mask"
            )
            return [_PLAIN if is_wide else _STEP]
        elif visit.name in FOLDS and not is_wide and any(map(self._is_wide, eqn.invars)):
            return [_in_range(FOLDS[visit.name], eqn)]
        return self.unknowns(visit)

    def branch(self, visit: Visit[str], branches: Sequence[Region]) -> Sequence[str]:
        if visit.args[0] != _PLAIN:
            is_outermost = visit.args[0] == _STEP and visit.eqn.invars[0] in self.outermost
            require(is_outermost, "pieces may take different branches")
            self.tests.append(visit.eqn.invars[0])
        return self._entered(visit)

    def loop(self, visit: Visit[str], loop: Loop) -> Sequence[str]:
        operands = loop.split(visit.args)
        require(set(operands.carry).union(operands.rows) <= {_PLAIN}, "a loop takes a result for one piece")
        return self._entered(visit)

    def scope(self, visit: Visit[str], body: Region) -> Sequence[str]:
        return self._entered(visit)

    def other(self, visit: Visit[str]) -> Sequence[str]:
        raise Illegal(f"the body holds a `{visit.name}`")

    def _entered(self, visit: Visit[str]) -> Sequence[str]:
        results = {fact for region in regions(visit.eqn) for fact in visit.enter(region).results}
        require(results <= {_PLAIN}, "a branch or a loop gives a result for one piece")
        return self.unknowns(visit)


def _in_range(combine: str, eqn: Equation) -> str:
    require(combine != "add" or not overflows_early(eqn.outvars[0].aval.dtype), "a longer sum could overflow")
    return combine


def _combined(eqn: Equation, args: Sequence[str]) -> str:
    """The combine of an operation's result, where some operands are parts."""
    name, (combine, *others) = eqn.primitive.name, [arg for arg in args if arg != _PLAIN]
    types = {atom.aval.dtype for atom in (*eqn.invars, *eqn.outvars)}
    is_float = all(jnp.issubdtype(dtype, jnp.floating) for dtype in types)
    is_scaled = name in ("mul", "neg") or (name == "div" and is_float and args[0] == combine)
    is_linear = (
        name in RESHAPES
        or name in ("transpose", "stop_gradient")
        or (name == "convert_element_type" and (is_float or len(types) == 1))
        or (name != "dot_general" and FOLDS.get(name) == combine)
        or (is_scaled and combine == "add")
    )
    is_joined = others == [combine] and JOINS.get(name) == combine
    require(is_joined or (is_linear and not others), f"`{name}` takes a result for one piece")
    return _in_range(combine, eqn)

"""Rewrite an online softmax that starts from an attention sink, so that the sink is its first update.

    peak, mass = sink, 1            peak = maximum(lowest, sink);  mass = 1 * exp(sink - peak)

The values are the same. The sums now depend on the maximum as they do after any other update, so `maxima.py` can
prove that no output depends on it.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from torch_pallas._private import jaxprs, refs
from torch_pallas._private.types import Equation, Var
from torch_pallas.ir import regions
from torch_pallas.ir.interpret import KEEP_CUSTOM, evaluate
from torch_pallas.ir.record import Call
from torch_pallas.ir.window import covers
from torch_pallas.schedule import axes_of, loops_of
from torch_pallas.schedule.edges import edges_of
from torch_pallas.schedule.totals import Total


def with_starts_as_updates(call: Call) -> Call:
    """Return `call` itself if it has no online softmax."""
    loops = {id(eqn): found for eqn, order in loops_of(call) if (found := _softmaxes(order.totals))}
    starts = {
        id(eqn): found
        for axis, order in enumerate(axes_of(call))
        if (found := _softmaxes(order.totals))
        for eqn in edges_of(call.jaxpr, call.grid, axis).first
        if _only_sets(eqn, found)
    }

    def branch(eqn: Equation, *args: Any) -> Any:
        if id(eqn) not in starts:
            return NotImplemented
        names = {id(arg): atom for arg, atom in zip(args, eqn.invars)}
        return regions.rebuild(eqn, args, lambda jaxpr, given: _started(jaxpr, given, names, starts[id(eqn)]))

    def loop(eqn: Equation, *args: Any) -> Any:
        if id(eqn) not in loops:
            return NotImplemented
        places = {carry.var: n for n, carry in enumerate(regions.Loop(eqn).body.carries, _first_carry(eqn))}
        if not places.keys() >= loops[id(eqn)].keys():
            return NotImplemented
        given = {var: args[places[var]] for var in loops[id(eqn)]}
        new = {places[var]: value for var, value in _updated(given, loops[id(eqn)]).items()}
        return jaxprs.bind(eqn, *(new.get(n, arg) for n, arg in enumerate(args)))

    rules = {**KEEP_CUSTOM, "cond": branch, "scan": loop, "while": loop}
    return call.replaying(rules) if loops or starts else call


def _first_carry(eqn: Equation) -> int:
    return regions.Loop(eqn).split(range(len(eqn.invars))).carry[0]


def _softmaxes(totals: Mapping[Var, Total]) -> dict[Var, Total]:
    """Return the totals that belong to an online softmax: the rescaled sums and their maxima."""
    peaks = {total.scale.peak for total in totals.values() if total.scale}
    return {var: total for var, total in totals.items() if total.scale or var in peaks}


def _only_sets(branch: Equation, totals: Mapping[Var, Total]) -> bool:
    """Whether the branch only initialises the totals, with one whole store to each."""
    for region in (region for region in regions.regions(branch) if region.jaxpr.eqns):
        own = [var for var, atom in region.fixed.items() if jaxprs.is_among(atom, totals)]
        uses = [eqn for eqn in region.jaxpr.eqns if not jaxprs.used_by([eqn]).isdisjoint(own)]
        used = jaxprs.used_by(region.jaxpr.eqns)
        is_set = lambda eqn: eqn.primitive.name == "swap" and covers(refs.transforms_of(eqn))
        if len(uses) != len(totals) or len(own) != len(totals) or not all(map(is_set, uses)):
            return False
        if any(eqn.outvars[0] in used for eqn in uses) or len({eqn.invars[0] for eqn in uses}) < len(own):
            return False
    return True


def _started(
    jaxpr: Any, given: Sequence[Any], names: Mapping[int, Var], totals: Mapping[Var, Total]
) -> list[Any]:
    homes = {
        names[id(ref)]: ref for ref in given if refs.is_ref(jaxprs.aval_of(ref)) and names[id(ref)] in totals
    }
    starts: dict[Var, Any] = {}

    def store(eqn: Equation, ref: Any, value: Any, *_: Any) -> Any:
        var = next((var for var, home in homes.items() if home is ref), None)
        if var is None:
            return NotImplemented
        starts[var] = jnp.reshape(value, ref.shape)
        return value

    evaluate(jaxpr, given, {**KEEP_CUSTOM, "swap": store})
    for var, value in _updated(starts, totals).items() if starts else ():
        homes[var][...] = value
    return []


def _lowest(like: Any) -> Any:
    return jnp.full_like(like, jnp.finfo(like.dtype).min)


def _updated(starts: Mapping[Var, Any], totals: Mapping[Var, Total]) -> dict[Var, Any]:
    sinks = {var: jnp.maximum(x, _lowest(x)) for var, x in starts.items() if not totals[var].scale}
    new = {var: jnp.maximum(_lowest(sink), sink) for var, sink in sinks.items()}
    for var, total in totals.items():
        if total.scale:
            peak, rows = total.scale.peak, dict(total.rows)
            weight = jnp.exp((sinks[peak] - new[peak]) * np.float32(total.scale.rate))
            weight = lax.squeeze(weight, [dim for dim in range(weight.ndim) if dim not in rows])
            weight = weight.transpose(np.argsort(list(rows.values())))
            new[var] = starts[var] * lax.broadcast_in_dim(weight, starts[var].shape, sorted(rows.values()))
    return {var: new[var] for var in starts}

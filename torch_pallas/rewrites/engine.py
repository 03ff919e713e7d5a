"""Apply a table of rewrite rules to a kernel's body. The operations that a rule emits are rewritten too."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from torch_pallas._private import jaxprs, mosaic_rules
from torch_pallas._private.types import Atom, Equation, Jaxpr
from torch_pallas.errors import UnsupportedError
from torch_pallas.ir.effects import uses_of
from torch_pallas.ir.interpret import evaluate
from torch_pallas.ir.record import Call, describe
from torch_pallas.ir.regions import TRANSPARENT, rebuild
from torch_pallas.rewrites.rules import Rule
from torch_pallas.rewrites.values import PIPELINE, Site, Tracked, read_body

_DEEPEST = 48


def describe_site(site: Site) -> str:
    """Write an operation as `cumsum of f32[8, 128]`."""
    avals = [value.aval for value in site.inputs] or [var.aval for var in site.eqn.outvars]
    if site.name in TRANSPARENT or not avals or not hasattr(avals[0], "dtype"):
        return site.name
    return f"{site.name} of {describe(avals[0])}"


def refuse(site: Site, reason: str, remedy: str | None = None) -> UnsupportedError:
    """Return the error for an operation that cannot be rewritten."""
    return UnsupportedError(
        f"The kernel's {describe_site(site)} cannot run on {site.chip}: {reason}.",
        location=site.location,
        remedy=remedy or "Write it with other operations, or compute it outside the pallas_call.",
    )


def apply_rules(call: Call, rules: Sequence[Rule], chip: Any) -> Call:
    """Return `call` with its body rewritten, or `call` itself, with no trace, if no rule applies.

    Rules see `chip` as `site.chip`. Its `str` names the target in errors.
    """
    find = finder(rules)
    matches = [(site, rule) for site in read_body(call.jaxpr, chip).sites if (rule := find(site))]
    if not matches:
        return call
    original, callers = call.jaxpr, {id(site.eqn): site.caller for site, _ in matches}
    rewritten = call.with_traced(lambda *refs: _Rewriter(find, chip, callers).run_body(original, refs))
    for site, rule in matches:
        what = f"{describe_site(site)} {rule.what}"
        rewritten = rewritten.noting(what, rule.why, site.location)
    return rewritten


def finder(rules: Sequence[Rule]) -> Callable[[Site], Rule | None]:
    by_name: dict[str, list[Rule]] = {}

    def find(site: Site) -> Rule | None:
        if site.name not in by_name:
            by_name[site.name] = [r for r in rules if r.primitives is None or site.name in r.primitives]
        return next((rule for rule in by_name[site.name] if rule.applies(site)), None)

    return find


class _Rewriter:
    def __init__(self, find: Callable[[Site], Rule | None], chip: Any, callers: dict[int, Any]) -> None:
        self.find, self.chip, self.callers, self.depth = find, chip, callers, 0
        self.values: dict[int, Tracked] = {}  # by the id of a tracer, which its Tracked keeps alive

    def run_body(self, jaxpr: Any, refs: Sequence[Any]) -> None:
        for var, ref in zip(jaxpr.invars, refs):
            only_loaded = all(eqn.primitive.name == "get" for eqn in uses_of(jaxpr, var))
            self.values[id(ref)] = Tracked(var.aval, array=ref, read_only=only_loaded)
        self.run(jaxpr, refs)

    def run(self, jaxpr: Jaxpr, args: Sequence[Any]) -> list[Any]:
        return evaluate(jaxpr, args, {"*": self.visit})

    def visit(self, eqn: Equation, *args: Any) -> Any:
        inputs = tuple(self.value_of(arg, atom) for arg, atom in zip(args, eqn.invars))
        site = Site(eqn, inputs, self.chip, rewriting=True, caller=self.callers.get(id(eqn)))
        rule = self.find(site)
        if rule is None and site.name == "run_scoped":
            return self.run_scoped(eqn, list(args))
        if rule is None and site.name in TRANSPARENT:
            return NotImplemented
        if (plain := jaxprs.in_plain_operations(eqn)) is not None:
            return self.run(plain, args)
        if site.name == PIPELINE:
            return site.bind(*args, body_jaxpr=mosaic_rules.retraced(eqn.params["body_jaxpr"], self.run))
        older = len(self.values)
        results = jaxprs.bind(eqn, *args) if rule is None else self.expand(rule, site)
        newer = set(itertools.islice(reversed(self.values), len(self.values) - older))
        for n, (result, var) in enumerate(zip(results, eqn.outvars, strict=True)):
            if rule is None and site.is_identity and id(result) not in self.values:
                self.values[id(result)] = dataclasses.replace(site.first, aval=var.aval, array=result)
            elif id(result) not in self.values:
                self.values[id(result)] = Tracked(var.aval, None if rule else site, site, result, position=n)
            elif id(result) in newer:
                made = self.values[id(result)]
                self.values[id(result)] = Tracked(var.aval, made.maker, site, result, position=made.position)
        return results

    def run_scoped(self, eqn: Equation, args: list[Any]) -> list[Any]:
        inside: list[Any] = []

        def replay(jaxpr: Jaxpr, values: Sequence[Any]) -> list[Any]:
            inside[:] = self.run(jaxpr, values)
            return inside

        results = rebuild(eqn, args, replay)
        for result, inner, var in zip(results, inside, eqn.outvars):
            self.values[id(result)] = Tracked(var.aval, array=result, inside=self.values.get(id(inner)))
        return results

    def value_of(self, arg: Any, atom: Atom) -> Tracked:
        if id(arg) not in self.values:
            self.values[id(arg)] = Tracked(atom.aval, array=arg)
        return self.values[id(arg)]

    def expand(self, rule: Rule, site: Site) -> list[Any]:
        if self.depth >= _DEEPEST:
            raise refuse(site, "no sequence of rewrites ends in operations that it has")
        args = [value.typed_array for value in site.inputs]
        several = site.eqn.primitive.multiple_results
        written = jaxprs.trace(
            lambda: rule.expand(site, *args) if several else [rule.expand(site, *args)], []
        )
        expected = [(var.aval.shape, var.aval.dtype) for var in site.eqn.outvars]
        assert [(aval.shape, aval.dtype) for aval in written.out_avals] == expected, (rule.what, site.eqn)
        self.depth += 1
        try:
            return self.run(written, [])
        finally:
            self.depth -= 1

"""What a rule may ask about an operation: its operands, and the operations that made them."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import jax
import numpy as np

from torch_pallas._private import jaxprs, mosaic_rules
from torch_pallas._private.types import Atom, Equation, Jaxpr
from torch_pallas.errors import Location
from torch_pallas.ir.regions import CALLS, TRANSPARENT, regions

T = TypeVar("T")
PIPELINE = "emit_pipeline"  # one primitive in newer JAX, and plain loops before


@dataclass(eq=False)
class Tracked:
    aval: Any
    maker: "Site | None" = None  # the operation that the back end sees
    meaning: "Site | None" = None  # the operation as it was written, before any rewrite
    array: Any = None  # a literal, or the tracer once the body is being rewritten
    read_only: bool = False  # a ref that the kernel only loads from
    inside: "Tracked | None" = None  # the same value within the `run_scoped` that returned it
    position: int = 0  # among the results of `maker`
    facts: dict[Any, Any] = field(default_factory=dict, repr=False)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(getattr(self.aval, "shape", ()))

    @property
    def dtype(self) -> Any:
        return getattr(self.aval, "dtype", None)

    @property
    def typed_array(self) -> Any:
        """`array`, with a literal as a NumPy scalar. It may otherwise be a Python number."""
        return (
            self.array if isinstance(self.array, jax.core.Tracer) else np.asarray(self.array, self.dtype)[()]
        )


@dataclass(frozen=True, eq=False)
class Site:
    """One operation in a kernel's body."""

    eqn: Equation
    inputs: tuple[Tracked, ...]
    chip: Any  # what the rules know about the target; None outside a kernel
    rewriting: bool = False  # the body is being rewritten anyway, so a rule may err on the safe side
    caller: Equation | None = None  # the user's call of the JAX function that the operation is part of

    @property
    def location(self) -> Location | None:
        """The user's line. JAX caches its own functions, whose operations keep the line of their first use."""
        return jaxprs.location_of(self.caller or self.eqn)

    @property
    def name(self) -> str:
        return str(self.eqn.primitive.name)

    @property
    def params(self) -> Mapping[str, Any]:
        return self.eqn.params

    @property
    def first(self) -> Tracked:
        return self.inputs[0]

    @property
    def out(self) -> Any:
        """The type of the first result."""
        return self.eqn.outvars[0].aval

    @property
    def is_identity(self) -> bool:
        """Whether it changes at most a value's weak type, so that no back end sees it."""
        if self.name == "convert_element_type":
            return bool(self.first.shape) and bool(self.first.dtype == self.out.dtype)
        return self.name in ("stop_gradient", "copy") and not (self.chip and self.chip.lacks(self.eqn))

    def bind(self, *args: Any, **changed: Any) -> Any:
        """Apply the same primitive to other operands."""
        results = jaxprs.bind(self.eqn, *args, **changed)
        return results if self.eqn.primitive.multiple_results else results[0]

    @functools.cached_property
    def bodies(self) -> list["Body"]:
        """The jaxprs that the operation holds. A loop's carries are values of unknown origin."""
        known = dict(zip(map(id, self.eqn.invars), self.inputs))
        bodies = []
        for region in regions(self.eqn):
            is_library = self.name in CALLS and mosaic_rules.is_library_function(jaxprs.opened(region.jaxpr))
            given = {} if self.name == "shard_map" else {var: known[id(a)] for var, a in region.fixed.items()}
            bodies.append(
                read_body(region.jaxpr, self.chip, given, self.caller or (self.eqn if is_library else None))
            )
        return bodies


@dataclass(frozen=True)
class Body:
    """A jaxpr's operations in order, each followed by those nested in it, and its results."""

    sites: Sequence[Site]
    results: Sequence[Tracked]


def read_body(
    jaxpr: Jaxpr, chip: Any, given: dict[Any, Tracked] | None = None, caller: Equation | None = None
) -> Body:
    """Read `jaxpr` without tracing it. `given` holds what is known of its parameters."""
    inner, env = jaxprs.opened(jaxpr), dict(given or {})
    if chip is None:
        env |= {var: Tracked(var.aval, array=x) for var, x in zip(inner.constvars, jaxprs.constants(jaxpr))}

    def read(atom: Atom) -> Tracked:
        if jaxprs.is_literal(atom):
            return Tracked(atom.aval, array=atom.val)
        return env.get(atom) or env.setdefault(atom, Tracked(atom.aval))

    sites: list[Site] = []
    for eqn in inner.eqns:
        site = Site(eqn, tuple(map(read, eqn.invars)), chip, caller=caller)
        if (plain := jaxprs.in_plain_operations(eqn)) is not None:
            body = read_body(plain, chip, dict(zip(jaxprs.opened(plain).invars, site.inputs)), caller or eqn)
            sites.extend(body.sites)
            env.update(zip(eqn.outvars, body.results))
            continue
        sites.append(site)
        bodies = site.bodies if site.name in TRANSPARENT or site.name == PIPELINE else []
        for body in bodies:
            sites.extend(body.sites)
        if site.is_identity:
            env[eqn.outvars[0]] = site.first
        elif site.name in CALLS or site.name == "run_scoped":
            env.update(zip(eqn.outvars, bodies[0].results))
        else:
            env.update((var, Tracked(var.aval, site, site, position=n)) for n, var in enumerate(eqn.outvars))
    return Body(sites, [read(atom) for atom in inner.outvars])


def fact(compute: Callable[[Tracked], T]) -> Callable[[Tracked], T]:
    """Memoise a property that a value derives from its operands, with no deep recursion on long chains."""

    @functools.wraps(compute)
    def cached(value: Tracked) -> T:
        stack = [value]
        while compute not in value.facts:
            top = stack[-1]
            operands = [v for site in (top.maker, top.meaning) if site for v in site.inputs]
            missing = [v for v in operands if compute not in v.facts]
            if missing:
                stack.extend(missing)
            elif compute not in stack.pop().facts:
                top.facts[compute] = compute(top)
        result: T = value.facts[compute]
        return result

    return cached

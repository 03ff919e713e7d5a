"""Primitives with nested jaxprs: how their operands and results map to the inner variables, and how to rebuild them.

    c, d = scan[jaxpr={lambda k, x, row: x + k * row, x}] a b rows     Region(fixed={k: a}, rows={row: rows},
                                                                              carries=[Carry(x, start=b, ...)])

An analysis or a rewrite that must follow control flow asks here, and does not count a loop's operands itself.
"""

import enum
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from torch_pallas._private import jaxprs, kernels, refs
from torch_pallas._private.jaxprs import opened
from torch_pallas._private.types import Array, Atom, Equation, Jaxpr, Var

T = TypeVar("T")
Replay = Callable[[Jaxpr, Sequence[Any]], list[Any]]  # runs a jaxpr on values, under the current trace
Rebuild = Callable[[Equation, Sequence[Any], Replay], list[Any]]


class Carry(NamedTuple):
    var: Var
    start: Atom  # an operand of the loop


@dataclass(frozen=True)
class Region:
    """A nested jaxpr. A parameter that has no operand is an allocated ref or a loop index."""

    jaxpr: Jaxpr
    fixed: Mapping[Var, Atom]  # the parameters that are one operand throughout
    results: Sequence[Atom] = ()  # what it gives for each result of its equation, if it gives them
    carries: Sequence[Carry] = ()  # each is replaced by the result in its place
    rows: Mapping[Var, Atom] = field(default_factory=dict)  # the parameters that run down an operand

    @property
    def operands(self) -> dict[Var, Atom]:
        """The operand that each parameter starts as, or takes its rows from."""
        return {**self.fixed, **dict(self.carries), **self.rows}


class LoopOperands(NamedTuple, Generic[T]):
    tested: Sequence[T]  # the constants of a `while`'s test
    fixed: Sequence[T]  # those of the body
    carry: Sequence[T]
    rows: Sequence[T]


@dataclass(frozen=True)
class Loop:
    """A `scan` or a `while`. Its results are the last carry, and then a `scan`'s stacked rows."""

    eqn: Equation

    @property
    def length(self) -> int | None:
        """The trip count of a `scan`. None for a `while`."""
        return self.eqn.params.get("length")

    @property
    def reverse(self) -> bool:
        return bool(self.eqn.params.get("reverse"))

    @property
    def carried(self) -> int:
        return len(self.split(self.eqn.invars).carry)

    def split(self, args: Sequence[T]) -> LoopOperands[T]:
        """Split a list with one value for each operand into the constants, the carry and the scanned arrays."""
        params = self.eqn.params
        if self.length is None:
            tests, carry = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
            return LoopOperands(args[:tests], args[tests:carry], args[carry:], ())
        fixed, carried = jaxprs.scan_counts(self.eqn)
        return LoopOperands((), args[:fixed], args[fixed : fixed + carried], args[fixed + carried :])

    @functools.cached_property
    def body(self) -> Region:
        jaxpr = self.eqn.params["body_jaxpr" if self.length is None else "jaxpr"]
        given = self.split(self.eqn.invars)
        return self._region(jaxpr, given.fixed, opened(jaxpr).outvars)

    @functools.cached_property
    def test(self) -> Region:
        """A `while`'s condition."""
        return self._region(self.eqn.params["cond_jaxpr"], self.split(self.eqn.invars).tested, ())

    def _region(self, jaxpr: Jaxpr, fixed: Sequence[Atom], results: Sequence[Atom]) -> Region:
        given, changing = self.split(self.eqn.invars), opened(jaxpr).invars[len(fixed) :]
        carries = [Carry(*pair) for pair in zip(changing, given.carry)]
        rows = dict(zip(changing[len(carries) :], given.rows))
        return Region(jaxpr, dict(zip(opened(jaxpr).invars, fixed)), results, carries, rows)

    @property
    def counters(self) -> list[int]:
        """The positions of the carries that go up by 1 in each iteration, like the index of a `fori_loop`."""
        pairs = enumerate(zip(self.body.carries, self.body.results))
        return [n for n, (carry, result) in pairs if _is_increment(self.body.jaxpr, carry.var, result)]

    @property
    def bound(self) -> tuple[int, Atom] | None:
        """For `while i < n: i += 1`, the position of `i` in the carry, and `n`: an operand or a literal."""
        if self.length is not None:
            return None
        test, eqns = self.test, self.test.jaxpr.eqns
        if (
            len(eqns) != 1
            or eqns[0].primitive.name != "lt"
            or opened(test.jaxpr).outvars[0] is not eqns[0].outvars[0]
        ):
            return None
        counter, stop = eqns[0].invars
        for tested, carry, result in zip(test.carries, self.body.carries, self.body.results):
            if tested.var is stop and carry.var is not result:
                return None
        position = next((n for n in self.counters if test.carries[n].var is counter), None)
        return (
            None if position is None else (position, stop if jaxprs.is_literal(stop) else test.operands[stop])
        )


def _is_increment(body: Jaxpr, var: Var, result: Atom) -> bool:
    made = next((eqn for eqn in body.eqns if result in eqn.outvars), None)
    if (
        made is None
        or made.primitive.name != "add"
        or var.aval.shape
        or var.aval.dtype not in ("int32", "int64")
    ):
        return False
    first, step = made.invars
    return first is var and jaxprs.is_literal(step) and bool(step.val == 1)


class Kind(enum.Enum):
    CALL = enum.auto()  # runs its one region once, so it means the same inlined
    BRANCH = enum.auto()  # its first operand chooses a region
    LOOP = enum.auto()
    SCOPE = enum.auto()  # a call that also allocates refs
    MAP = enum.auto()  # runs its region on each shard
    WRAPPER = enum.auto()  # one operation to every analysis, which is opened only to reach a kernel in it
    KERNEL = enum.auto()  # a kernel, or a part of one that Pallas expands later


@dataclass(frozen=True)
class Construct:
    kind: Kind
    regions: Callable[[Equation], list[Region]]
    rebuild: Rebuild | None = None


def _once(jaxpr: Jaxpr, operands: Sequence[Atom]) -> Region:
    return Region(jaxpr, dict(zip(opened(jaxpr).invars, operands)), opened(jaxpr).outvars)


def callee(eqn: Equation) -> Jaxpr:
    """Return the function that a call, with or without a custom rule, applies."""
    keys = ("jaxpr", "call_jaxpr", "call", "fwd_jaxpr", "callee")
    return next(eqn.params[key] for key in keys if key in eqn.params)


def _closure(jaxpr: Jaxpr, eqn: Equation) -> Region:
    """The operands of a scope are the values that its body closes over."""
    return Region(jaxpr, dict(zip(jaxprs.parameters(jaxpr), eqn.invars)), opened(jaxpr).outvars)


def _kernel(eqn: Equation) -> list[Region]:
    mapping, body = eqn.params["grid_mapping"], eqn.params["jaxpr"]
    outputs = body.invars[mapping.num_index_operands + mapping.num_inputs :][: mapping.num_outputs]
    given = eqn.invars[len(body.constvars) + mapping.num_dynamic_grid_bounds :]
    return [Region(body, dict([*zip(body.constvars, eqn.invars), *zip(body.invars, given)]), outputs)]


def _mesh_kernel(eqn: Equation) -> list[Region]:
    given, made = len(eqn.invars), len(eqn.outvars)
    return [
        Region(body, _closure(body, eqn).fixed, jaxprs.parameters(body)[given : given + made])
        for body in eqn.params["jaxprs"]
    ]


def _stateful(eqn: Equation) -> list[Region]:
    """`run_state`, and the `for_loop` of older JAX after its index, put each operand in a ref and return all."""
    body = opened(eqn.params["jaxpr"])
    state = body.invars[len(body.invars) - len(eqn.outvars) :]
    filled = [var for var, has in zip(state, eqn.params.get("is_initialized") or state) if has]
    return [Region(body, dict(zip(filled, eqn.invars)), state)]


def _solver(eqn: Equation) -> list[Region]:
    """A `custom_linear_solve` runs one of its four functions. The other three are only for derivatives."""
    counts = eqn.params["const_lengths"]
    constants = eqn.invars[counts.matvec + counts.vecmat :][: counts.solve]
    return [_once(eqn.params["jaxprs"].solve, [*constants, *eqn.invars[sum(counts) :]])]


def _expanded(eqn: Equation) -> list[Region]:
    plain = jaxprs.in_plain_operations(eqn)
    return [] if plain is None else [_once(plain, eqn.invars)]


def _pipeline(eqn: Equation) -> list[Region]:
    return [Region(jaxpr, {}) for jaxpr in jaxprs.subjaxprs(eqn)]


def pipeline_as_loops(eqn: Equation, args: Sequence[Any]) -> tuple[Jaxpr, Sequence[Any]]:
    """Return what one of the `PIPELINES` stands for, and the arguments of that."""
    if eqn.primitive.name == "emit_pipeline":
        return kernels.expand_pipeline(eqn), args
    return eqn.params["jaxpr"], kernels.pipeline_body_arguments(eqn, args)


def _inline(eqn: Equation, args: Sequence[Any], replay: Replay) -> list[Any]:
    (region,), values = regions(eqn), dict(zip(map(id, eqn.invars), args))
    return replay(region.jaxpr, [values[id(atom)] for atom in region.fixed.values()])


def _call(eqn: Equation, args: Sequence[Any], replay: Replay) -> list[Any]:
    return replay(callee(eqn), args)


def _cond(eqn: Equation, args: Sequence[Any], replay: Replay) -> list[Any]:
    index, *operands = args
    branches = [lambda branch=branch: replay(branch, operands) for branch in eqn.params["branches"]]
    return switch(index, branches, eqn.params.get("branches_platforms"))


def switch(index: Any, branches: Sequence[Callable[[], T]], platforms: Sequence[Any] | None) -> T:
    """With `platforms`, which has None for the default, the lowering chooses the branch and `index` does not."""
    if platforms is not None:
        named = {name: branch for names, branch in zip(platforms, branches) for name in names or ["default"]}
        return lax.platform_dependent(**named)
    if len(branches) == 2:
        return lax.cond(index != 0, branches[1], branches[0])
    return lax.switch(index, branches)


def _scan(eqn: Equation, args: Sequence[Any], replay: Replay) -> list[Any]:
    loop = Loop(eqn)
    _, fixed, start, rows = loop.split(args)

    def step(carry: list[Array], row: list[Array]) -> tuple[list[Array], list[Array]]:
        results = replay(loop.body.jaxpr, [*fixed, *carry, *row])
        return results[: len(start)], results[len(start) :]

    options = {key: eqn.params[key] for key in ("length", "reverse", "unroll")}
    carry, stacks = lax.scan(step, list(start), list(rows), **options)
    return [*carry, *stacks]


def _while(eqn: Equation, args: Sequence[Any], replay: Replay) -> list[Any]:
    """A batched loop is rebuilt with a scalar condition. Members of the batch that have finished keep their carry."""
    loop = Loop(eqn)
    tested, fixed, start, _ = loop.split(args)
    test = lambda carry: replay(loop.test.jaxpr, [*tested, *carry])[0]
    step = lambda carry: replay(loop.body.jaxpr, [*fixed, *carry])

    def masked_step(carry: list[Any]) -> list[Any]:
        going = test(carry)
        masks = [lax.broadcast_in_dim(going, old.shape, range(going.ndim)) for old in carry]
        return list(map(jnp.where, masks, step(carry), carry))

    if is_batched_while(eqn):
        return lax.while_loop(lambda carry: test(carry).any(), masked_step, list(start))
    return lax.while_loop(test, step, list(start))


def is_batched_while(eqn: Equation) -> bool:
    """Whether it is a `while` whose condition is an array, as `jax.vmap` makes it."""
    return eqn.primitive.name == "while" and bool(Loop(eqn).test.jaxpr.out_avals[0].shape)


def _run_scoped(eqn: Equation, args: Sequence[Any], replay: Replay) -> list[Any]:
    return refs.run_scoped(eqn, lambda *scoped: replay(eqn.params["jaxpr"], [*args, *scoped]))


def _run_state(eqn: Equation, args: Sequence[Any], replay: Replay) -> list[Any]:
    body = eqn.params["jaxpr"]
    replayed = jaxprs.trace(lambda *state: replay(body, state), [var.aval for var in opened(body).invars])
    return jaxprs.bind(eqn, *args, jaxpr=opened(replayed))


def _shard_map(eqn: Equation, args: Sequence[Any], replay: Replay) -> list[Any]:
    params = eqn.params
    mapped = jax.shard_map(
        lambda *shards: tuple(replay(params["jaxpr"], shards)),
        mesh=params["mesh"],
        in_specs=tuple(params["in_specs"]),
        out_specs=tuple(params["out_specs"]),
        axis_names=params.get("newly_manual_axes") or params["manual_axes"],
        check_vma=False,
    )
    return list(mapped(*args))


CUSTOM_CALLS = frozenset({"custom_jvp_call", "custom_vjp_call"})
CALLS = CUSTOM_CALLS | {
    *("jit", "pjit", "closed_call", "core_call", "eval_jaxpr", "remat2", "checkpoint"),
    *("custom_vmap_call", "remat_opt", "composite", "linear_call"),
}
KERNELS = frozenset({"pallas_call", "core_map", "mpmd_map"})
# Primitives in newer JAX, and plain loops before. Their regions do not say which operand is which.
PIPELINES = frozenset({"emit_pipeline", "pipeline_body"})

CONSTRUCTS: dict[str, Construct] = {
    **dict.fromkeys(CALLS, Construct(Kind.CALL, lambda eqn: [_once(callee(eqn), eqn.invars)], _call)),
    "cond": Construct(
        Kind.BRANCH, lambda eqn: [_once(b, eqn.invars[1:]) for b in eqn.params["branches"]], _cond
    ),
    "scan": Construct(Kind.LOOP, lambda eqn: [Loop(eqn).body], _scan),
    "while": Construct(Kind.LOOP, lambda eqn: [Loop(eqn).test, Loop(eqn).body], _while),
    "run_scoped": Construct(Kind.SCOPE, lambda eqn: [_closure(eqn.params["jaxpr"], eqn)], _run_scoped),
    "shard_map": Construct(Kind.MAP, lambda eqn: [_once(eqn.params["jaxpr"], eqn.invars)], _shard_map),
    "run_state": Construct(Kind.WRAPPER, _stateful, _run_state),
    "custom_linear_solve": Construct(Kind.WRAPPER, _solver, _inline),
    "call_hi_primitive": Construct(Kind.WRAPPER, _expanded, _inline),
    "pallas_call": Construct(Kind.KERNEL, _kernel),
    "core_map": Construct(Kind.KERNEL, lambda eqn: [_closure(eqn.params["jaxpr"], eqn)]),
    "mpmd_map": Construct(Kind.KERNEL, _mesh_kernel),
    "for": Construct(Kind.KERNEL, _stateful),
    **dict.fromkeys(PIPELINES, Construct(Kind.KERNEL, _pipeline)),
}


def _of_kind(*kinds: Kind) -> frozenset[str]:
    return frozenset(name for name, construct in CONSTRUCTS.items() if construct.kind in kinds)


CONTROL_FLOW = _of_kind(Kind.CALL, Kind.BRANCH, Kind.LOOP, Kind.SCOPE)
TRANSPARENT = CONTROL_FLOW | _of_kind(Kind.MAP)  # what rules reach into


def kind_of(eqn: Equation) -> Kind | None:
    """None for an operation that holds no jaxpr, or only the scalar function of a reduction or a scatter."""
    construct = CONSTRUCTS.get(eqn.primitive.name)
    return construct.kind if construct else None


def regions(eqn: Equation) -> list[Region]:
    construct = CONSTRUCTS.get(eqn.primitive.name)
    return construct.regions(eqn) if construct else []


def rebuild(eqn: Equation, args: Sequence[Any], replay: Replay) -> list[Any]:
    """Apply the construct to `args`, with `replay` running each of its jaxprs."""
    build = CONSTRUCTS[eqn.primitive.name].rebuild
    assert build is not None, eqn.primitive.name
    return build(eqn, args, replay)


def nested(eqn: Equation) -> Iterator[Equation]:
    """Yield the equations that run inside `eqn`, at any depth. It need not be one of the constructs."""
    known = eqn.primitive.name in CONSTRUCTS
    for jaxpr in [region.jaxpr for region in regions(eqn)] if known else jaxprs.subjaxprs(eqn):
        for inner in jaxpr.eqns:
            yield inner
            yield from nested(inner)


def holds(eqn: Equation, names: frozenset[str] | set[str]) -> bool:
    return any(inner.primitive.name in names for inner in nested(eqn))

"""A program for one signature, and the programs derived from it. Each part is made once, on demand."""

import contextlib
import functools
import itertools
import logging
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch

from torch_pallas import autograd
from torch_pallas._private import debugging, jax_config, jaxprs, meshes, torch_state
from torch_pallas.backends import health
from torch_pallas.backends.dtypes import FOUR_BITS, TO_TORCH
from torch_pallas.backends.family import Module
from torch_pallas.backends.place import Job, Runner, family_of, runtime_of
from torch_pallas.bridge import forks
from torch_pallas.bridge.adapters import first_nan, four_bits, wide_types
from torch_pallas.bridge.keys import trees
from torch_pallas.bridge.keys.globals import code_of
from torch_pallas.bridge.keys.signature import Signature, Spec
from torch_pallas.bridge.traces import new_values
from torch_pallas.bridge.traces.backward_rule import with_rule
from torch_pallas.bridge.traces.mistakes import explained
from torch_pallas.bridge.traces.tracing import Traced, trace
from torch_pallas.caches.memory import Once
from torch_pallas.errors import GradientError, KernelError, KernelWarning, UnsupportedError
from torch_pallas.ir import validate
from torch_pallas.ir.fingerprint import Fingerprint, fingerprint
from torch_pallas.ir.program import Program
from torch_pallas.layouts.wide import floats, integers
from torch_pallas.targets import CPU, TARGETS, Target

logger = logging.getLogger(__name__)
T = TypeVar("T")
Mask = tuple[bool, ...]
# One way of deriving a plan from another: a key of _DERIVATIONS, then that function's arguments.
Transformation = tuple[Any, ...]
_OPAQUE_PROGRAMS = itertools.count()


class Plan:
    def __init__(
        self, signature: Signature, traced: Traced, parent: "Plan | None" = None, step: Transformation = ()
    ) -> None:
        self.signature, self.traced, self.parent = signature, traced, parent
        self.steps: tuple[Transformation, ...] = () if parent is None else (*parent.steps, step)
        self._is_on_cpu = signature.device.type == "cpu"
        self._parts: dict[Any, Once[Any]] = {}
        self._lock = threading.Lock()

    @staticmethod
    def traced_for(signature: Signature) -> "Plan":
        health.warn_once(signature.target.family)
        forks.check_xla_can_run(signature.definition.name, "be traced")
        _refuse_if_outdated(signature, "the graph that calls it was made")
        definition = signature.definition
        # A static's own state is in the signature, and the globals that its code reads are not.
        passed = [code_of(static.value) for static in trees.statics_in(signature.tree)]
        definition.watch.add([definition.function, definition.rule, *passed])
        with _tracing(signature, signature.settings.x64), torch_state.unobserved():
            return Plan(signature, new_values.arranged(signature, trace(signature)))

    def part(self, key: Any, make: Callable[[], T]) -> T:
        cell = self._parts.get(key)
        if cell is None:
            with self._lock:
                cell = self._parts.setdefault(key, Once())
        return cell.get(make)

    def derived(self, *step: Any) -> "Plan":
        return self.part(step, lambda: Plan(self.signature, self.traced, self, step))

    @property
    def root(self) -> "Plan":
        return self if self.parent is None else self.parent.root

    def following(self, steps: Sequence[Transformation]) -> "Plan":
        return functools.reduce(lambda plan, step: plan.derived(*step), steps, self)

    def tracing(self) -> contextlib.AbstractContextManager[None]:
        """The context in which this plan's program is transformed and lowered."""
        return _tracing(self.signature, self.traced.program.x64, self.traced.stand_in)

    @property
    def program(self) -> Program:
        return self.part("program", self._derive)

    def _derive(self) -> Program:
        if self.parent is None:
            return self.traced.program
        name, *arguments = self.steps[-1]
        # A backward of the user's own is traced only now.
        if "custom_vjp_call" in jaxprs.primitives_in(self.root.ruled_program.jaxpr):
            _refuse_if_outdated(self.signature, "its forward ran")
        with self.tracing(), self._explained(name):
            program = _DERIVATIONS[name](self.parent, *arguments)
            if name == "backward":
                validate.check_index_maps(program)
                program = program.replace(
                    long_inputs=self.parent.long_among_saved(arguments[0], *arguments[2:])
                )
        return program

    def _explained(self, doing: str) -> contextlib.AbstractContextManager[None]:
        definition = self.signature.definition
        kind = UnsupportedError if doing in ("batched", "in_place") else GradientError
        return explained(f"Deriving the {doing} form of {definition.name}", definition.location, kind=kind)

    @property
    def ruled_program(self) -> Program:
        """The program with the user's backward attached."""
        return (
            self.program
            if self.parent
            else self.part("ruled", lambda: with_rule(self.signature, self.traced))
        )

    def gradient(self, wanted: Mask, reference: bool = False) -> autograd.Gradient:
        def make() -> autograd.Gradient:
            with self.tracing(), self._explained("backward"):
                return autograd.gradient(
                    self.program if reference else self.ruled_program,
                    wanted,
                    reference=reference,
                    target=self.signature.shaped_for,
                )

        return self.part(("gradient", wanted, reference), make)

    def long_among_saved(self, wanted: Mask, reference: bool = False) -> tuple[int, ...]:
        """Which of the values that are saved for the backward are int64 tensors, in a trace of 32 bits."""
        if not self.program.long_inputs:
            return ()
        forward = self.derived("forward", wanted, *[True] * reference)
        is_long = [position in self.program.long_inputs for position in range(len(wanted))]
        is_long += [spec.dtype == torch.int64 for spec in forward.outputs]
        return tuple(n for n, index in enumerate(self.gradient(wanted, reference).saved) if is_long[index])

    @property
    def outputs(self) -> list[Spec]:
        """The shape and dtype of each result. Those of gradients are known even where deriving them fails."""
        if self.parent is not None and self.steps[-1][0] in ("backward", "pullback"):
            avals = [aval for aval, wanted in zip(self.parent.program.in_avals, self.steps[-1][1]) if wanted]
            return [Spec(aval.shape, self._dtype_of(aval)) for aval in avals]
        own = list(self.traced.dtypes) if self._takes_users_tensors else []
        dtypes = self.part("dtypes", lambda: [*own, *self._dtypes_of(self.program)[len(own) :]])
        return [Spec(tuple(aval.shape), dtype) for aval, dtype in zip(self.program.out_avals, dtypes)]

    def _dtype_of(self, aval: Any) -> torch.dtype:
        return TO_TORCH[
            floats.SINGLES.get(aval.dtype, aval.dtype) if self.traced.program.in_float32 else aval.dtype
        ]

    def _dtypes_of(self, program: Program) -> list[torch.dtype]:
        pairs = zip(program.out_avals, integers.long_results(program))
        return [torch.int64 if is_long else self._dtype_of(aval) for aval, is_long in pairs]

    @property
    def follows_operands(self) -> bool:
        """Whether the plan's operands start with the call's tensors, so that it can be rebuilt for other sizes."""
        return self.is_pullback or self.steps in ((), (("in_place",),))

    @property
    def is_pullback(self) -> bool:
        """Whether it is the call's backward, starting from the inputs."""
        return [step[0] for step in self.steps] == ["pullback"]

    @property
    def _takes_users_tensors(self) -> bool:
        return all(step[0] in ("forward", "batched", "in_place") for step in self.steps)

    @property
    def fingerprint(self) -> Fingerprint:
        return self.part("fingerprint", lambda: fingerprint(self.program.jaxpr))

    @property
    def runnable(self) -> Program:
        """The program in the types that the target computes in."""
        return self.part("runnable", lambda: self.with_target_types(self.program))

    def with_target_types(self, program: Program) -> Program:
        is_own = program.jaxpr is self.program.jaxpr
        dtypes = [spec.dtype for spec in self.outputs] if is_own else self._dtypes_of(program)
        doing = f"Preparing {program.name} for {self.signature.target}"
        with self.tracing(), explained(doing, program.location, kind=UnsupportedError):
            return wide_types.for_target(program, self.signature.shaped_for, dtypes)

    def running(self) -> contextlib.AbstractContextManager[None]:
        """The context in which a program with the target's types is repaired, lowered and estimated."""
        x64 = self.traced.program.x64 and self.signature.shaped_for.family != "tpu"
        return _tracing(self.signature, x64, self.traced.stand_in)

    @property
    def repaired(self) -> Program:
        return self.part("repaired", lambda: self.repair(self.runnable))

    def repair(self, program: Program) -> Program:
        """`program` has the target's types."""
        target = self.signature.target
        forks.check_xla_can_run(program.name, "be lowered")
        with (
            self.running(),
            explained(f"Preparing {program.name} for {target}", program.location, kind=UnsupportedError),
        ):
            repaired = family_of(target).repair(program, target, fallback=self.signature.definition.fallback)
        for rewrite in repaired.rewrites:
            logger.info("%s for %s: %s", program.name, target, rewrite)
        return repaired

    @property
    def op(self) -> torch_state.Op:
        """The overload of the kernel's op that stands for it in a graph."""
        op, target = self.signature.definition.op, self.signature.target
        if self.signature.device.type != "cuda" or torch.compiler.is_exporting():
            return op.default

        def waits() -> bool:
            from torch_pallas.backends.host.running import waits_on_host

            # Fake CUDA tensors on a machine with no card are traced for the CPU.
            card = target if target.family == "gpu" else TARGETS["sm90"]
            plan = (
                self
                if card is target
                else Plan.traced_for(replace(self.signature, target=card)).following(self.steps)
            )
            repaired = plan.repaired
            with plan.running():
                return waits_on_host(repaired)

        try:
            return op.waiting if self.part("waits", waits) else op.default
        except KernelError:  # it is raised again when the plan runs
            return op.default

    @property
    def runner(self) -> Runner:
        """The function that runs the program on the signature's device."""
        if self._is_on_cpu:
            forks.check_xla_can_run(self.traced.program.name, "run on CPU tensors")
        return self.part("runner", self._load)

    def _load(self) -> Runner:
        signature, program, outputs, start = self.signature, self.program, self.outputs, time.perf_counter()
        for rewrite in program.rewrites:
            if rewrite.what.startswith(autograd.REFERENCE_GRADIENT):
                warnings.warn(f"{program.name}: {rewrite}", KernelWarning, stacklevel=2)
        if all(0 in spec.shape for spec in outputs):
            return lambda tensors: [
                torch.empty(s.shape, dtype=s.dtype, device=signature.device) for s in outputs
            ]
        job = Job(
            self.runnable,
            signature.target,
            signature.device,
            lambda: self.repaired,
            self.cache_key,
            self._lower_for,
            self._identity,
        )
        doing = f"Compiling {program.name} for {signature.target}"
        with (
            self.running(),
            explained(doing, program.location, kind=UnsupportedError),
            torch_state.unobserved(),
        ):
            run = runtime_of(signature.device).load(job)
        logger.debug("%s took %.3f s", doing, time.perf_counter() - start)
        if signature.settings.by_name[debugging.NANS]:
            run = first_nan.watching(run, self._watched())
        if any(spec.dtype in FOUR_BITS for spec in (*signature.specs, *outputs, *self.root.outputs)):
            run = four_bits.adapt(run, [spec.dtype for spec in outputs])
        if wide_types.needs_words(program, signature.shaped_for):
            run = wide_types.on_words(run, [spec.dtype for spec in outputs])
        takes_the_call = all(step[0] in ("forward", "in_place", "pushforward") for step in self.steps)
        return _validating(run, signature) if self._is_on_cpu and takes_the_call else run

    def _watched(self) -> first_nan.Watched:
        signature, title = self.signature, self.traced.program.name
        inputs = [f"`{name}`" for name in signature.names]
        results = [f"`{path}`" for path in trees.leaf_paths(self.traced.results, "result")]
        results[: len(signature.mutated)] = [inputs[position] for position in signature.mutated]
        if not self._takes_users_tensors:
            title, count = f"The derivative of {title}", len(self.program.out_avals)
            results = [f"its result {position}" for position in range(count)]
            if len(self.steps) == 1 and self.steps[0][0] in ("backward", "pullback"):
                title = f"The backward of {self.traced.program.name}"
                results = [
                    f"the gradient of {name}" for name, wanted in zip(inputs, self.steps[0][1]) if wanted
                ]
            inputs = inputs if self.is_pullback else []
        program = self.runnable  # which may have more operands and results: the high words of 64-bit integers
        inputs += ["a 64-bit integer"] * (len(program.in_avals) - len(inputs)) * bool(inputs)
        results += ["a 64-bit integer"] * (len(program.out_avals) - len(results))
        on_cpu = functools.partial(
            _tracing, replace(signature, target=CPU), program.x64, self.traced.stand_in
        )
        return first_nan.Watched(program, title, str(signature.target), inputs, results, on_cpu)

    def _lower_for(self, target: Target) -> Module:
        plan = Plan.traced_for(replace(self.signature, target=target, recorded_for=None)).following(
            self.steps
        )
        with plan.running(), meshes.as_gspmd():  # in this order, since the first puts back JAX's settings
            return family_of(target).lower(plan.repaired, target)

    def cache_key(self) -> str | None:
        # A fallback must warn in every process, and it is the repair that warns.
        may_be_kept = self.fingerprint.complete and not self.signature.definition.fallback
        return self._description() if may_be_kept else None

    def _identity(self) -> str:
        # Programs that we cannot see into are told apart by the order in which they come.
        number = "" if self.fingerprint.complete else self.part("number", lambda: str(next(_OPAQUE_PROGRAMS)))
        return f"{self._description()} {self.signature.definition.fallback} {number}"

    def _description(self) -> str:
        signature, program = self.signature, self.program
        names = [program.name, *(call.name for call in program.calls)]
        place = (
            signature.device.type,
            signature.target,
            signature.recorded_for,
            signature.settings,
            jax_config.of_equations(program.jaxpr),
        )
        options = program.x64, program.in_float32, program.long_inputs, program.donated, program.optimize
        return f"{self.fingerprint.digest} {names} {place!r} {options} {self.outputs}"

    def failure_of_gradient(self, wanted: Mask) -> KernelError | None:
        try:
            self.gradient(wanted)
        except KernelError as error:
            return error
        return None


def _validating(run: Runner, signature: Signature) -> Runner:
    if (validate := signature.definition.validate) is None:
        return run

    def validated(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        args, kwargs = trees.rebuild(signature.tree, iter(tensors))
        validate(*args, **kwargs)
        return run(tensors)

    return validated


def _refuse_if_outdated(signature: Signature, since: str) -> None:
    definition = signature.definition
    if signature.is_outdated:
        raise KernelError(
            f"{definition.name} reads `{definition.watch.changed}`, which has changed since {since}.",
            location=definition.location,
            remedy="Pass the value as an argument, or change it only between steps.",
        )


@contextlib.contextmanager
def _tracing(signature: Signature, x64: bool, stand_in: Target | None = None) -> Iterator[None]:
    target = stand_in or signature.shaped_for
    watch = signature.definition.watch
    with watch.tracing(), signature.settings.applied(), family_of(target).tracing(target), jaxprs.x64(x64):
        yield


_DERIVATIONS: dict[str, Callable[..., Program]] = {
    "forward": lambda plan, wanted, reference=False: plan.gradient(wanted, reference).forward,
    "backward": lambda plan, wanted, used, reference=False: plan.gradient(wanted, reference).backward(used),
    "pullback": lambda plan, wanted, used: autograd.pullback(
        plan.ruled_program, wanted, used, plan.signature.shaped_for
    ),
    "pushforward": lambda plan, moving: autograd.pushforward(plan.program, moving),
    "batched": lambda plan, axes, size: autograd.batched(plan.ruled_program, axes, size),
    "in_place": lambda plan: plan.program.replace(donated=plan.signature.mutated),
}

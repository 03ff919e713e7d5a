"""One choice of static arguments, and the programs that it gives."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from torch_pallas import costs
from torch_pallas.autograd import is_inexact
from torch_pallas.backends import judges
from torch_pallas.backends.place import family_of
from torch_pallas.bridge.keys import trees
from torch_pallas.bridge.keys.signature import Signature, with_keywords
from torch_pallas.bridge.keys.space import Statics
from torch_pallas.bridge.plan import Mask, Plan
from torch_pallas.bridge.tuning.coverage import Coverage, coverage_of
from torch_pallas.costs.chips import CHIPS
from torch_pallas.ir import validate
from torch_pallas.ir.record import describe
from torch_pallas.targets import CPU, TARGETS

Tensors = Sequence[torch.Tensor]


def arguments_for(signature: Signature, given: Sequence[torch.Tensor | None]) -> list[costs.Argument]:
    values = [None if tensor is None else tensor.numpy() for tensor in given]
    return list(map(costs.Argument, signature.names, values))


def saved_arguments(inputs: Sequence[costs.Argument], saved: Sequence[int]) -> list[costs.Argument]:
    """Those that a backward starts with."""
    return [inputs[position] if position < len(inputs) else costs.Argument() for position in saved]


@dataclass(frozen=True, eq=False)
class Candidate:
    statics: Statics
    plan: Plan
    wanted: Mask  # the inputs to differentiate by. Empty for the forward alone.
    arguments: Sequence[costs.Argument]

    @staticmethod
    def traced(
        signature: Signature, statics: Statics, wanted: Mask, given: Sequence[torch.Tensor | None]
    ) -> "Candidate":
        # Its plan stays out of the table of plans, where a large space would push out those in use.
        plan = Plan.traced_for(replace(signature, tree=with_keywords(signature.tree, statics)))
        with plan.tracing():
            validate.check_index_maps(plan.program)
        return Candidate(statics, plan, wanted, arguments_for(plan.signature, given))

    @functools.cached_property
    def coverage(self) -> Coverage:
        with self.plan.tracing():
            return coverage_of(self.plan.program)

    @property
    def result_types(self) -> str:
        paths = trees.leaf_paths(self.plan.traced.results, "result")
        return ", ".join(f"{path} {describe(aval)}" for path, aval in zip(paths, self.plan.program.out_avals))

    @property
    def used(self) -> Mask:
        return tuple(map(is_inexact, self.plan.program.out_avals))

    @property
    def plans(self) -> list[Plan]:
        """What the target would run: the call, or else its forward and its backward."""
        if self.wanted:
            return [
                self.plan.derived("forward", self.wanted),
                self.plan.derived("backward", self.wanted, self.used),
            ]
        return [self.plan.derived("in_place") if self.plan.signature.mutated else self.plan]

    @property
    def repairs(self) -> int:
        is_repaired = self.plan.signature.target != CPU
        return sum(len(plan.repaired.rewrites) for plan in self.plans) if is_repaired else 0

    @functools.cached_property
    def estimates(self) -> list[costs.Estimate]:
        return self._estimates(compiles=False)

    def compiled_seconds(self) -> float:
        """The time once it has been judged: a GPU's machine code may show it to be slower than it seemed."""
        is_gpu = self.plan.signature.target.family == "gpu"
        return (
            sum(estimate.seconds for estimate in self._estimates(compiles=True)) if is_gpu else self.seconds
        )

    def _estimates(self, compiles: bool) -> list[costs.Estimate]:
        """A target that has no model borrows another's, which is good only for ranking."""
        target = self.plan.signature.target
        modelled = target if target.name in CHIPS else TARGETS["sm80" if target.family == "gpu" else "v5e"]
        programs = [plan.runnable if target == CPU else plan.repaired for plan in self.plans]
        given = [self.arguments]
        if self.wanted:
            given.append(saved_arguments(self.arguments, self.plan.gradient(self.wanted).saved))
        with self.plan.running():
            return [
                costs.estimate_program(program, modelled, None, own, compiles=compiles and modelled == target)
                for program, own in zip(programs, given)
            ]

    @property
    def seconds(self) -> float:
        return sum(estimate.seconds for estimate in self.estimates)

    def judge(self) -> judges.Verdict:
        """Raise `UnsupportedError` if lowering refuses a program, or the best judge that is here does."""
        target = self.plan.signature.target
        with self.plan.running():
            verdicts = [
                judges.judge(family_of(target).lower(plan.repaired, target), target) for plan in self.plans
            ]
        return min(verdicts, key=lambda verdict: verdict.judge is not None)

    def on_cpu(self) -> "Candidate":
        """The same trace, to be run for its sequential meaning."""
        signature = replace(self.plan.signature, device=torch.device("cpu"), target=CPU)
        return (
            self
            if signature == self.plan.signature
            else replace(self, plan=Plan(signature, self.plan.traced))
        )

    def runner(self, inputs: Tensors, grads: Tensors) -> Callable[[], list[torch.Tensor]]:
        """Return a function that gives the results and then the gradients, and leaves `inputs` as they are."""
        if not self.wanted:
            return functools.partial(self.plan.runner, inputs)
        (forward, backward), saved = (
            (plan.runner for plan in self.plans),
            self.plan.gradient(self.wanted).saved,
        )

        def run() -> list[torch.Tensor]:
            values = [*inputs, *forward(inputs)]
            results = values[len(inputs) : len(inputs) + len(self.used)]
            return [*results, *backward([*(values[position] for position in saved), *grads])]

        return run

    @property
    def result_names(self) -> list[str]:
        """Of what `runner` gives."""
        inputs = [name for name, is_wanted in zip(self.plan.signature.names, self.wanted) if is_wanted]
        results = trees.leaf_paths(self.plan.traced.results, "result")
        return [*(f"`{path}`" for path in results), *(f"the gradient of `{name}`" for name in inputs)]

"""`tp.lower_step`."""

import functools
import importlib.util
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from torch_pallas import costs, reports
from torch_pallas._private import meshes, splice, torch_xla_api
from torch_pallas.backends import judges, tpu, xla
from torch_pallas.backends.family import Module, Report
from torch_pallas.backends.tpu.lowering import payloads_in
from torch_pallas.bridge.keys.definition import location_of
from torch_pallas.bridge.keys.signature import caller
from torch_pallas.bridge.offline import stand_ins
from torch_pallas.bridge.offline.lowered import HasModule
from torch_pallas.bridge.simulation import SIMULATION
from torch_pallas.errors import KernelError, Location, MissingPackageError
from torch_pallas.ir.program import Program
from torch_pallas.targets import Target, TpuTarget, find_target


@dataclass(frozen=True, repr=False)
class LoweredStep(HasModule):
    """A whole torch_xla graph as a TPU would be handed it. Printed, it shows its kernels, time and memory."""

    target: TpuTarget
    module: Module
    result: Any  # what the step returned
    programs: Mapping[str, Program]  # as repaired, by their functions' names in the graph

    def compile(self) -> Report:
        """Run libtpu's compiler, with no device. Raises `KernelError` if it refuses."""
        return tpu.compile(self.module, self.target)

    def judge(self) -> judges.Verdict:
        """Compile if libtpu is installed, and else ask a weaker judge. The verdict says which spoke."""
        return judges.judge(self.module, self.target)

    def estimate(self) -> reports.Profile:
        """The time and memory of the kernels and of XLA's work around them, worked out with no device."""
        return self._profile

    @functools.cached_property
    def _profile(self) -> reports.Profile:
        with tpu.tracing(self.target):
            estimate = costs.estimate_step(
                self.module.program.name, self.stablehlo, self.programs, self.target
            )
        return reports.Profile.of(estimate)

    @property
    def _contents(self) -> str:
        counts = {"kernel": len(self.payloads), "repair": len(self.rewrites)}
        return (
            "It has "
            + " and ".join(f"{count} {name}{'s' * (count != 1)}" for name, count in counts.items())
            + "."
        )

    def __repr__(self) -> str:
        headline, _, rest = repr(self.estimate()).partition("\n")
        return f"{headline}. {self._contents}\n{rest}"

    def _repr_html_(self) -> str:
        return self.estimate()._repr_html_()


def lower_step(
    step: Callable[..., Any], /, *args: Any, target: str | Target = "v5e", **kwargs: Any
) -> LoweredStep:
    """Call `step(*args, **kwargs)` on `xla` tensors, and lower all that it does for a TPU that you need not have.

        tp.lower_step(train_step, batch, target="v5e").compile()

    The step takes effect as any other does: its graph runs on your own device at the next `torch_xla.sync()`.
    It must stay lazy, so it may not sync, read values or be compiled with `torch.compile`.

    If an argument is or holds a meta tensor, as a module or an optimizer may, the step runs on copies of its arguments
    that have no memory. It then allocates nothing and has no effect, and its result holds meta tensors.
    """
    chip = find_target(target)
    if not isinstance(chip, TpuTarget):
        raise KernelError(f"tp.lower_step takes a TPU target, and {chip} is not one.", location=caller())
    if importlib.util.find_spec("torch_xla") is None:
        raise MissingPackageError(
            "tp.lower_step needs the torch_xla package, which is not installed.",
            location=caller(),
            remedy='Install the `xla` extra, as in `pip install ".[xla]"`.',
        )
    torch_xla_api.refresh_views()
    importlib.import_module("torch_xla").sync(wait=True)
    if stand_ins.has_meta((step, args, kwargs)):
        recording = _record_on_stand_ins(step, args, kwargs, chip)
    else:
        recording = _record(step, args, kwargs, chip, {})
    programs: dict[str, Program] = {}

    def for_chip(marker: str) -> str:
        module = xla.lower_for(marker, chip)
        programs[splice.main_of(marker)] = module.program
        return module.stablehlo

    graph = splice.splice(recording.stablehlo, xla.MARKER, for_chip, recording.aliases)
    meshes.set_partitions(graph, torch_xla_api.spmd_devices() or 1)
    rewrites = [rewrite for program in programs.values() for rewrite in program.rewrites]
    name = getattr(step, "__name__", type(step).__name__ if isinstance(step, torch.nn.Module) else "the step")
    program = Program.trace(lambda: [], [], name).replace(
        location=location_of(step), rewrites=tuple(dict.fromkeys(rewrites))
    )
    return LoweredStep(chip, Module(program, str(graph), payloads_in(graph)), recording.result, programs)


@dataclass(frozen=True)
class _Recording:
    result: Any
    stablehlo: str
    aliases: dict[int, int]  # for each updated argument, the result that reuses its memory


def _record_on_stand_ins(step: Callable[..., Any], args: Any, kwargs: Any, chip: Target) -> _Recording:
    with stand_ins.leaving_no_trace(torch_xla_api.live_tensors()):
        made = stand_ins.StandIns()
        step, args = made.copy_of(step), [made.copy_of(arg) for arg in args]
        kwargs = {name: made.copy_of(arg) for name, arg in kwargs.items()}
        recording = _record(step, args, kwargs, chip, made.sources)
        return replace(recording, result=stand_ins.as_meta(recording.result))


def _line_that_raised(error: Exception) -> Location | None:
    """The innermost line that is not torch's, torch_xla's or ours."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in (
            "torch",
            "torch_xla",
            "torch_pallas",
        ):
            return Location(frame.f_code.co_filename, line)
    return None


def _record(
    step: Callable[..., Any], args: Any, kwargs: Any, chip: Target, sources: Mapping[int, int]
) -> _Recording:
    """`sources` holds the graph's argument behind each stand-in, by its `id`."""
    before = {
        id(tensor): (tensor, torch_xla_api.tensor_id(tensor)) for tensor in torch_xla_api.live_tensors()
    }
    outer, SIMULATION.lowering_for = SIMULATION.lowering_for, chip
    try:
        # Autograd's own threads cannot count 128 devices or more, nor any that came after its first backward.
        with (
            torch_xla_api.only_tracing(),
            torch.autograd.set_multithreading_enabled(False),
            stand_ins.refusing_meta(always=bool(sources)),
        ):
            result = step(*args, **kwargs)
    except RuntimeError as error:
        if "nexpected execution" in str(error):
            raise KernelError(
                "The step ran its graph before it ended, so there is no whole graph to lower.",
                location=_line_that_raised(error) or location_of(step),
                remedy="Keep torch_xla.sync(), .item(), .cpu(), printing and torch.compile outside the step.",
            ) from error
        raise
    finally:
        SIMULATION.lowering_for = outer
    is_new = lambda tensor: (
        id(tensor) not in sources or torch_xla_api.tensor_id(tensor) != before[id(tensor)][1]
    )
    outputs = torch_xla_api.pending([*filter(is_new, torch_xla_api.live_tensors())])
    # The graph is written out in the order of its results, and the estimate of its memory goes by that order.
    outputs.sort(key=torch_xla_api.tensor_id)
    if not outputs:
        raise KernelError(
            "The step left nothing to compute on xla tensors.",
            location=location_of(step),
            remedy=f'Move its tensors with .to("xla"), and return its result. {stand_ins.PASS_THEM}',
        )
    text, arguments = torch_xla_api.graph_of(outputs)
    updated = {
        sources.get(id(tensor), before[id(tensor)][1]): position
        for position, tensor in enumerate(outputs)
        if id(tensor) in before
    }
    return _Recording(
        result, text, {position: updated[old] for position, old in enumerate(arguments) if old in updated}
    )

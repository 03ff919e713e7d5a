"""Search for the fastest form of a call. A form is a candidate kernel: some steps merged, and some `Way`s taken.

Each form is fully repaired and then estimated, with XLA's work around it. The search is bounded by a count and never
by the clock, so that every host of a job makes the same choice. The choice is a `Recipe`, which is cached on disk.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace

from torch_pallas._private import jax_config, jaxprs
from torch_pallas.caches import disk
from torch_pallas.costs import Estimate, estimate_program
from torch_pallas.costs.chips import chip_of
from torch_pallas.costs.estimate import Bound
from torch_pallas.costs.registers import plain_bytes
from torch_pallas.costs.units import time_text
from torch_pallas.errors import UnsupportedError
from torch_pallas.ir.effects import has_ordered_effects
from torch_pallas.ir.emit import emit
from torch_pallas.ir.fingerprint import fingerprint
from torch_pallas.ir.operands import round_up
from torch_pallas.ir.program import Program
from torch_pallas.ir.record import Call
from torch_pallas.layouts.tpu import fitting, vmem
from torch_pallas.layouts.tpu.optimize import policy
from torch_pallas.layouts.tpu.optimize.bitcasts import without_outer_bitcasts
from torch_pallas.layouts.tpu.optimize.plans import Plan, plans_of
from torch_pallas.layouts.tpu.tiling import Tiling
from torch_pallas.progress import Progress
from torch_pallas.rewrites.tpu.choices import INEXACT, Choices, Way
from torch_pallas.targets import MIB, TpuTarget

UNJUDGED = "used a form that was not compiled offline", "the offline compiler gave no answer"

_WORTH = 0.97  # a form must take less than this fraction of a simpler one's time
_SAME, _WORTH_IN_WORK = 1.005, 0.9  # or as long with less compute, which merging may expose
_UNITS: tuple[Bound, ...] = ("matrix", "vector", "scalar")
# How much the blocks and scratch may grow, as fractions of the VMEM limit.
_GROWTH = (1 / 64, 1 / 16, 1 / 8, 1 / 4, 1 / 2, 3 / 4, 3 / 2)
# A form takes a fixed time to trace, and a time for each equation. These allow about 3 s on one core.
_MOST_FORMS, _MOST_EQUATIONS = 12, 6000
_QUIET_SECONDS = 3.0


@dataclass(frozen=True)
class Bench:
    """What the search needs from the TPU back end."""

    target: TpuTarget
    tiling: Tiling
    finish: Callable[[Call, Choices], Call]  # applies the remaining repairs
    # Raises UnsupportedError if libtpu, or else the layout passes, refuse a call. Returns whether they gave a verdict.
    check: Callable[[Call], bool]
    is_asked_for: bool  # by optimize=True


@dataclass(frozen=True)
class Recipe:
    """How to make a form from the call, as data that can be stored."""

    ways: Sequence[str] = ()  # the names of the `Way`s that it takes
    factors: Sequence[tuple[int, int]] = ()  # how many steps are merged along each axis
    apart: bool = False  # as in `Plan`
    fusable: Sequence[int] = ()  # the axes that may be merged without a loop
    has_direct_float16: bool = False
    notes: Sequence[tuple[str, str]] = ()  # what was done, and why

    def taking(self, way: Way) -> "Recipe":
        return replace(self, ways=(*self.ways, way.name))

    def noting(self, what: str, why: str) -> "Recipe":
        return replace(self, notes=(*self.notes, (what, why)))


@dataclass(frozen=True)
class _Form:
    recipe: Recipe
    call: Call  # finished
    offered: set[Way]  # the ways that apply to it
    merging: str  # what was merged, for the notes
    estimate: Estimate

    @property
    def seconds(self) -> float:
        return self.estimate.seconds

    @property
    def work(self) -> float:
        """The seconds for which the compute units are busy. DMAs may hide this time."""
        return sum(part.busy.get(unit, 0.0) for part in self.estimate.kernels for unit in _UNITS)

    def after(self, last: "_Form", what: str) -> "_Form":
        """Add a note that says what changed since the form `last`, and how much the estimate gained."""
        if self.seconds < _WORTH * last.seconds:
            gain = f"the estimate falls from {time_text(last.seconds)} to {time_text(self.seconds)}"
        else:
            gain = f"the body's work falls from {time_text(last.work)} to {time_text(self.work)}, beside the copies"
        return replace(self, recipe=self.recipe.noting(what, f"a faster form: {gain}"))


def fastest(call: Call, bench: Bench) -> Call:
    """Return the repaired call in the form with the lowest estimate that the compiler accepts.

    Without `optimize=True`, a user's kernel that compiles as written is returned as it is.
    """
    maker = _Maker(call, bench)
    first = maker.plainest()
    plain = maker(first)[0]
    if not (bench.is_asked_for or call.is_derived or first.ways or set(plain.rewrites) - plain.guards):
        return plain
    key, is_judged = maker.key(), True
    if key and (stored := disk.read(key)):
        recipe = Recipe(**json.loads(stored))
    else:
        with Progress(_MOST_FORMS, f"looking for a faster form of {call.name}", _QUIET_SECONDS) as progress:
            recipe, is_judged = _Search(maker, first, progress).run()
        if key and is_judged:
            disk.write(key, json.dumps(asdict(recipe)).encode())
    finished, _, merged = maker(recipe)
    for what, why in (*recipe.notes, *[UNJUDGED] * (not is_judged)):
        finished = finished.noting(what, why, schedules=what == merged)
    return finished


class _NoForm(UnsupportedError):
    """The steps cannot be merged in that way."""


class _Maker:
    """Builds and caches the form for each recipe."""

    def __init__(self, call: Call, bench: Bench) -> None:
        self.call, self.bench = call, bench
        self.arguments = call.interface[0] if call.interface else call.argument_types
        # A limit that the user set stands. The default one leaves most of VMEM unused on some chips.
        self.limit = self.room = vmem.limit_of(call, bench.target)
        if getattr(call.compiler_params, "vmem_limit_bytes", None) is None:
            self.room = max(self.limit, min(3 * self.limit, bench.target.vmem_bytes // 2))
        self._made: dict[str, tuple[Call, set[Way], str]] = {}
        self._merged: dict[str, tuple[Call, str] | None] = {}
        self._last = Choices()

    def __call__(self, recipe: Recipe) -> tuple[Call, set[Way], str]:
        """Return the repaired call, the `Way`s that apply to it, and a description of the merging."""
        name = json.dumps(asdict(replace(recipe, notes=())))
        if name in self._made:
            return self._made[name]
        if recipe.has_direct_float16:
            call, *rest = self(replace(recipe, has_direct_float16=False))
            self._made[name] = without_outer_bitcasts(call, self.arguments, self.bench.tiling), *rest  # type: ignore[assignment]
        else:
            source, merged = self._source(recipe)
            self._last = Choices(frozenset(Way[w] for w in recipe.ways))
            self._made[name] = self.bench.finish(source, self._last), self._last.offered, merged
        return self._made[name]

    def plainest(self) -> Recipe:
        try:
            self(Recipe())
        except UnsupportedError as error:
            # A gather's table that does not fit in VMEM can stay in HBM if its rows are loaded one by one.
            if Way.ROW_LOADS not in self._last.offered:
                raise
            return Recipe().taking(Way.ROW_LOADS).noting(Way.ROW_LOADS.value, error.summary)
        return Recipe()

    def alone(self, call: Call) -> Program:
        return Program.trace(lambda *args: emit(call, args), self.arguments, call.name)

    def key(self) -> str | None:
        """Return the key in the disk cache, or None if the call cannot be cached."""
        found = fingerprint(self.alone(self.call).jaxpr) if disk.folder() else None
        place = self.bench.target, self.bench.is_asked_for, jax_config.current()
        return f"form of {found.digest} {place!r}" if found and found.complete else None

    def _source(self, recipe: Recipe) -> tuple[Call, str]:
        if not recipe.factors:
            return self.call, ""
        name, bench = repr((recipe.factors, recipe.apart, recipe.fusable)), self.bench
        if name not in self._merged:
            factors = dict(recipe.factors)
            self._merged[name] = policy.merged(
                self.call, factors, recipe.apart, recipe.fusable, bench.target, bench.tiling
            )
        if (done := self._merged[name]) is None:
            raise _NoForm("The steps cannot be merged.")
        return self._with_room(done[0]), done[1]

    def _with_room(self, call: Call) -> Call:
        """Raise the VMEM limit, since the repairs would otherwise split the merged blocks again."""
        need = vmem.needs(call, self.bench.tiling)[1]
        if need <= self.limit:
            return call
        size = min(round_up(need + need // 4, MIB), self.room)
        return fitting.with_limit(call, size, self.limit, "the merged steps may need more than the default")


class _Search:
    def __init__(self, maker: _Maker, first: Recipe, progress: Progress) -> None:
        self.maker, self.bench, self.chip = maker, maker.bench, chip_of(maker.bench.target)
        self.progress, self.tried, self.equations = progress, 0, 0
        self.forms = [self._estimated(first)]  # each is faster than the last

    @property
    def best(self) -> _Form:
        return self.forms[-1]

    def run(self) -> tuple[Recipe, bool]:
        """Return the best recipe, and whether the compiler gave a verdict on it."""
        self._try_ways()
        if self._try_merging():
            self._try_ways()  # one that lost on small blocks may win on large ones
        self._try_direct_float16()
        return self._accepted()

    def _estimated(self, recipe: Recipe) -> _Form:
        call, offered, merged = self.maker(recipe)
        self.equations += sum(1 for _ in jaxprs.equations(call.jaxpr))
        return _Form(
            recipe, call, offered, merged, estimate_program(self.maker.alone(call), self.bench.target)
        )

    def _is_spent(self, kept: int = 0) -> bool:
        """Whether the budget of forms and equations is used up, with `kept` forms held in reserve."""
        share = (_MOST_FORMS - kept) / _MOST_FORMS
        return self.tried >= share * _MOST_FORMS or (
            self.equations >= share * _MOST_EQUATIONS and self.tried > 1
        )

    def _form(self, recipe: Recipe) -> _Form | None:
        """Return None if the recipe cannot be repaired, or needs too much VMEM."""
        self.progress.report(f"form {self.tried + 1}", min(self.tried, _MOST_FORMS - 1), _MOST_FORMS)
        self.tried, needs = self.tried + 1, lambda call: vmem.needs(call, self.bench.tiling)[1]
        try:
            finished = self.maker(recipe)[0]
        except UnsupportedError:
            return None
        return (
            self._estimated(recipe)
            if needs(finished) <= max(self.maker.room, needs(self.forms[0].call))
            else None
        )

    def _try_ways(self) -> None:
        for way in Way:
            last, is_allowed = self.best, self.bench.is_asked_for or way not in INEXACT
            if (
                is_allowed
                and way in last.offered
                and way.name not in last.recipe.ways
                and not self._is_spent()
            ):
                form = self._form(last.recipe.taking(way))
                if form is None or form.seconds > _SAME * last.seconds:
                    continue
                if form.seconds < _WORTH * last.seconds or form.work < _WORTH_IN_WORK * last.work:
                    self.forms.append(form.after(last, way.value))

    def _try_merging(self) -> bool:
        start, call, tiling = self.best, self.maker.call, self.bench.tiling
        if not call.static_grid or 0 in call.grid or has_ordered_effects(call) or self._is_at_the_limit():
            return False
        held, fusable = vmem.total(vmem.buffers(call), tiling), policy.fusable_axes(call)
        budgets = [min(held + int(share * self.maker.limit), self.maker.room) for share in _GROWTH]
        if fusable:
            self._try_plans(start, plans_of(call, tiling, self.chip, fusable, budgets), fusable)
        # A loop over the merged steps needs fewer registers than one fused body, so try it even if fusing is legal.
        loops = plans_of(call, tiling, self.chip, [], budgets)
        self._try_plans(start, loops if self.best is start else loops[len(loops) // 2 :][:1], [])
        return self.best is not start

    def _try_plans(self, start: _Form, plans: Sequence[Plan], fusable: Sequence[int]) -> None:
        """Try the middle plan, then larger blocks while the estimate improves, or else smaller ones."""

        def gains(plan: Plan) -> bool | None:
            if self._is_at_the_limit() or (self._is_spent(kept=1) and self.best is not start):
                return False
            factors = tuple(plan.factors.items())
            form = self._form(
                replace(start.recipe, factors=factors, apart=plan.apart, fusable=tuple(fusable))
            )
            if form is not None and form.seconds < _WORTH * self.best.seconds:
                self.forms.append(form.after(start, form.merging))
                return True
            return None if form is None else False

        middle = len(plans) // 2
        outcome = gains(plans[middle]) if plans else None
        reached, misses = self.best, 0
        for plan in plans[middle + 1 :] if outcome is not None else ():
            misses = 0 if gains(plan) else misses + 1
            if misses == 2:
                break
        for plan in reversed(plans[:middle] if self.best is reached else ()):
            if gains(plan) is False or self._is_spent():
                break

    def _is_at_the_limit(self) -> bool:
        """Whether the best form is at the roofline: the time to move each array once, or to do the matmuls."""
        estimate = self.best.estimate
        once = sum(plain_bytes(operand.shape, operand.dtype) for operand in self.maker.call.operands)
        moving = min(once, estimate.hbm_bytes) / self.chip.hbm_bandwidth
        flops = sum(part.matrix_flops for part in estimate.kernels)
        return _WORTH * estimate.seconds <= max(moving, flops / self.chip.sustained_flops)

    def _try_direct_float16(self) -> None:
        last, recipe = self.best, replace(self.best.recipe, has_direct_float16=True)
        if (
            self.maker(recipe)[0] is not last.call
            and (form := self._estimated(recipe)).seconds < _WORTH * last.seconds
        ):
            self.forms.append(form.after(last, "took the bits of float16 operands inside the kernel"))

    def _accepted(self) -> tuple[Recipe, bool]:
        """Return the fastest form that compiles. The fallback is the first form, which the caller compiles later."""
        refusals, is_judged = [], True
        while len(self.forms) > 1:
            try:
                is_judged = self.bench.check(self.best.call)
                break
            except UnsupportedError as error:
                refusals.append(
                    (f"passed over a form that {self.forms.pop().recipe.notes[-1][0]}", error.summary)
                )
        return replace(self.best.recipe, notes=(*self.best.recipe.notes, *refusals)), is_judged

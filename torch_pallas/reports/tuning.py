"""What tuning found, as text and as a table in a notebook."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal
from xml.etree.ElementTree import Element, tostring

from torch_pallas.costs.units import time_text
from torch_pallas.reports.markup import add, add_lists
from torch_pallas.reports.text import bullets, table

_SHOWN = 8  # accepted trials, and reasons for rejection


def statics_text(statics: Mapping[str, object]) -> str:
    return ", ".join(
        f"{name}={getattr(value, '__name__', None) or repr(value)}" for name, value in statics.items()
    )


@dataclass(frozen=True)
class Trial:
    """One candidate's time, or else why it was rejected."""

    statics: dict[str, object]
    seconds: float | None = None  # by the tuning's method. None if it was rejected, or pruned before timing.
    refusal: str | None = None
    estimate: float | None = None  # None where the target has no model, or the candidate did not get that far
    repairs: int = 0
    pruned: bool = False  # too slow by its estimate to be compiled or run
    compared: bool = False  # whether its results were computed, and are the reference's


@dataclass(frozen=True, repr=False)
class Tuning:
    """The trials, in the order of the space. Printed, it shows the fastest and the reasons for rejection."""

    name: str
    target: str
    method: Literal["roofline", "timing"]
    trials: tuple[Trial, ...]
    reference: dict[str, object]  # the statics whose results the others must give
    judge: str | None = None  # who accepted the best
    backward: bool = False
    notes: tuple[str, ...] = ()  # what was not checked

    @property
    def ranked(self) -> list[Trial]:
        """Those that have a time, fastest first."""
        timed = [trial for trial in self.trials if trial.seconds is not None]
        return sorted(timed, key=lambda trial: (trial.seconds, trial.repairs))

    @property
    def best(self) -> dict[str, object]:
        """The keywords to call the kernel with."""
        return dict(self.ranked[0].statics)

    @property
    def seconds(self) -> float:
        return self.ranked[0].seconds or 0.0

    @property
    def headline(self) -> str:
        how = "measured" if self.method == "timing" else "by the roofline estimate"
        return (
            f"{self.name}{' and its backward' * self.backward} on {self.target}: the best of {len(self.trials)} is "
            f"{statics_text(self.best)}, at {time_text(self.seconds)} {how}"
        )

    @property
    def rows(self) -> list[tuple[str, ...]]:
        rows = [(*self.best, "time", "to the best", "repairs", "")]
        for trial in self.ranked[:_SHOWN]:
            seconds = trial.seconds or 0.0
            values = (statics_text({name: value}).partition("=")[2] for name, value in trial.statics.items())
            state = "pruned" if trial.pruned else "same results" if trial.compared else "results not compared"
            rows.append(
                (
                    *values,
                    time_text(seconds),
                    f"{seconds / (self.seconds or 1):.2f}",
                    str(trial.repairs),
                    state,
                )
            )
        return rows

    @property
    def lists(self) -> dict[str, list[str]]:
        rejected = sum(trial.refusal is not None for trial in self.trials)
        lists = {
            f"Rejected, {rejected} of {len(self.trials)}": reasons(self.trials),
            "Not checked": list(self.notes),
        }
        return {title: items for title, items in lists.items() if items}

    @property
    def footer(self) -> str:
        rest = sum(trial.refusal is None for trial in self.trials) - len(self.rows) + 1
        return f"{f'{rest} more are slower. ' * (rest > 0)}The reference is {statics_text(self.reference)}."

    def __repr__(self) -> str:
        lines = [self.headline, "", *(f"  {line}" for line in table(self.rows)), f"  {self.footer}"]
        return "\n".join([*lines, *bullets(self.lists)])

    def _repr_html_(self) -> str:
        root = Element("div")
        add(root, "h4", self.headline)
        body = add(root, "table")
        for position, cells in enumerate(self.rows):
            row = add(body, "tr")
            for cell in cells:
                add(row, "td" if position else "th", cell)
        add(root, "p", self.footer)
        add_lists(root, self.lists)
        return tostring(root, "unicode", short_empty_elements=False)


def reasons(trials: tuple[Trial, ...]) -> list[str]:
    """One line for each reason for rejection, with the first candidate that it applies to."""
    groups: dict[str, list[Trial]] = {}
    for trial in trials:
        if trial.refusal is not None:
            groups.setdefault(trial.refusal, []).append(trial)
    lines = [
        f"{statics_text(first.statics)}{f' and {len(others)} more' * bool(others)}: {reason}"
        for reason, (first, *others) in groups.items()
    ]
    return lines[:_SHOWN] + [f"and {len(lines) - _SHOWN} more reasons"] * (len(lines) > _SHOWN)

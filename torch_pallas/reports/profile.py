"""Where an estimate's time goes, as text and as a picture."""

import textwrap
from dataclasses import dataclass, fields
from xml.etree.ElementTree import Element, tostring

from torch_pallas.costs.accuracy import accuracy_of
from torch_pallas.costs.chips import CHIPS
from torch_pallas.costs.estimate import BOUNDS, Bound, Estimate, Part
from torch_pallas.costs.units import bytes_text, flops_text, time_text
from torch_pallas.reports.markup import add, add_lists
from torch_pallas.reports.text import bullets, table

_HEADINGS = ("", "runs", "time", "share", "bound", *BOUNDS, "FLOPs", "HBM")
_COLOURS = dict(zip(BOUNDS, ("#0a4c95", "#2a9d8f", "#e08a1e", "#8e5ea2", "#c0392b")))
_LINE, _MARGIN, _LABEL, _BAR, _WIDTH = 15, 16, 90, 560, 820
_DRAWN = 12  # parts


@dataclass(frozen=True, repr=False)
class Profile(Estimate):
    """An estimate that shows itself: as a table when printed, and with a picture in a notebook."""

    @staticmethod
    def of(estimate: Estimate) -> "Profile":
        return Profile(**{field.name: getattr(estimate, field.name) for field in fields(estimate)})

    @property
    def headline(self) -> str:
        return f"{self.name} on {self.target}: about {time_text(self.seconds)}, by the {self.method} estimate"

    @property
    def accuracy(self) -> str:
        """How far estimates for this chip have been from measured times."""
        return accuracy_of(self.target)

    @property
    def ranked(self) -> list[Part]:
        return sorted(self.kernels, key=lambda part: -part.seconds)

    @property
    def advice(self) -> list[str]:
        """What to change, for the parts that take the most time first."""
        lines = [f"{self._heading(part)}: {line}" for part in self.ranked for line in self._advice_for(part)]
        return list(dict.fromkeys(lines))

    def _advice_for(self, part: Part) -> tuple[str, ...]:
        if part.seconds < self.seconds / 20 or not part.seconds:
            return ()
        if part.advice:
            return part.advice
        if part.name == "XLA's copies":
            lines = [line for line in sorted(part.lines, key=part.lines.__getitem__) if line]
            most = f", most of all at {lines[-1].short}" if lines else ""
            return (
                f"They pad, slice or transpose arrays{most}. `explain` shows whether a repair added them.",
            )
        if part.bound == "steps":
            is_short = part.is_kernel and part.steps <= 2 * part.runs
            return (
                "Starting it takes longer than its work. Fuse it with a neighbour, or give it more to do.",
            ) * is_short
        unit, share = "HBM" if part.bound == "memory" else f"the {part.bound} units", _share(part, part.bound)
        return (
            f"It keeps {unit} busy {share} of the time. Only less work would help much.",
        ) * part.is_kernel

    @property
    def summary(self) -> list[str]:
        """The table of parts, and the whole against the chip's limits."""
        chip, seconds = CHIPS[self.target], self.seconds or 1
        rate, bandwidth = self.flops / seconds, self.hbm_bytes / seconds
        over = ", which is too little" * (self.peak_bytes > chip.hbm_bytes)
        return [
            *table([_HEADINGS, *(self._cells(part) for part in self.ranked)]),
            "",
            f"Arithmetic: {flops_text(rate)}/s, {rate / chip.matrix_flops:.0%} of the {chip.model}'s peak.",
            f"HBM: {bandwidth / 1e9:.0f} GB/s, {bandwidth / chip.hbm_peak:.0%} of its peak.",
            f"Memory: {bytes_text(self.argument_bytes)} of arguments, {bytes_text(self.output_bytes)} of results and "
            f"{bytes_text(self.temp_bytes)} of temporaries. The chip has {bytes_text(chip.hbm_bytes)}{over}.",
            *textwrap.wrap(f"Accuracy: {self.accuracy}", 108, subsequent_indent="  "),
        ]

    def _label(self, part: Part) -> str:
        """Most bodies are called `body` or `kernel`."""
        return part.name if part.owner in ("", self.name, part.name) else f"{part.owner}.{part.name}"

    def _heading(self, part: Part) -> str:
        return self._label(part) + (f" ({part.location.short})" if part.location else "")

    def _cells(self, part: Part) -> tuple[str, ...]:
        return (
            self._label(part),
            str(part.runs),
            time_text(part.seconds),
            f"{part.seconds / (self.seconds or 1):.0%}",
            part.bound,
            *(_share(part, bound) for bound in BOUNDS),
            flops_text(part.flops).removesuffix("FLOP").strip(),
            bytes_text(part.hbm_bytes),
        )

    @property
    def lists(self) -> dict[str, list[str]]:
        lists = {"Assumed": list(self.assumptions), "What to change": self.advice}
        return {title: items for title, items in lists.items() if items}

    def __repr__(self) -> str:
        lines = [self.headline, "", *(f"  {line}".rstrip() for line in self.summary)]
        return "\n".join([*lines, *bullets(self.lists)])

    def _repr_html_(self) -> str:
        root = Element("div")
        add(root, "h4", self.headline)
        root.append(self._drawing())
        add(root, "pre", "\n".join(self.summary))
        add_lists(root, self.lists)
        return tostring(root, "unicode", short_empty_elements=False)

    @property
    def svg(self) -> str:
        """For each part, a bar of its time, and within that a bar for each unit."""
        return tostring(self._drawing(), "unicode")

    def _drawing(self) -> Element:
        root = Element(
            "svg", {"xmlns": "http://www.w3.org/2000/svg", "role": "img", "font-family": "monospace"}
        )
        add(root, "title", self.headline)
        paper, y = add(root, "rect", fill="white"), _MARGIN
        scale = _BAR / (max((part.seconds for part in self.kernels), default=0) or 1)
        for part in self.ranked[:_DRAWN]:
            title = f"{self._label(part)}: {time_text(part.seconds)}, bound by {part.bound}"
            add(root, "text", title, x=_MARGIN, y=y + 10, font_size=12, font_weight="bold")
            y += _LINE + 4
            add(
                root,
                "rect",
                x=_LABEL,
                y=y,
                width=part.seconds * scale,
                height=_LINE * len(BOUNDS),
                fill="#eef1f4",
            )
            for bound in BOUNDS:
                busy = part.busy.get(bound, 0.0)
                add(root, "text", bound, x=_MARGIN, y=y + 11, font_size=11)
                add(
                    root,
                    "rect",
                    x=_LABEL,
                    y=y + 2,
                    width=busy * scale,
                    height=_LINE - 4,
                    fill=_COLOURS[bound],
                )
                label = f"{_share(part, bound)}  {time_text(busy)}"
                add(root, "text", label, x=_LABEL + part.seconds * scale + 8, y=y + 11, font_size=11)
                y += _LINE
            y += _LINE
        for element in (root, paper):
            element.attrib.update(width=str(_WIDTH), height=str(y))
        root.set("viewBox", f"0 0 {_WIDTH} {y}")
        return root


def _share(part: Part, bound: Bound) -> str:
    return f"{part.busy.get(bound, 0.0) / (part.seconds or 1):.0%}"

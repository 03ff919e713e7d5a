"""A report for a terminal."""

import os
import textwrap
from collections.abc import Iterator, Mapping, Sequence

from torch_pallas.errors import Location
from torch_pallas.reports.explanation import HEADINGS, Explanation, cost_of, what_of


def as_text(explanation: Explanation) -> str:
    lines = [explanation.headline]
    for location, rewrites in explanation.by_line.items():
        lines += ["", f"  {line_of(location)}"]
        for rewrite in rewrites:
            lines += [
                f"    {what_of(rewrite)}",
                f"      why:  {rewrite.why}",
                f"      cost: {cost_of(rewrite)}",
            ]
        if time := explanation.time_of(location):
            lines.append(f"    estimate: {time}")
    for title, layout in explanation.sections:
        lines += ["", f"  {title}  {place_of(layout.location) if layout.location else ''}".rstrip()]
        lines += [f"    {line}" for line in table([HEADINGS, *(cover.cells for cover in layout.covers)])]
        lines += [f"    {line}" for line in layout.orders]
    if explanation.schedule:
        lines += ["", "  Schedule", *(f"    {n}. {what}" for n, what in enumerate(explanation.schedule, 1))]
    return "\n".join(lines)


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip() for row in rows]


def place_of(location: Location) -> str:
    return str(location).removeprefix(os.getcwd().rstrip(os.sep) + os.sep)


def line_of(location: Location | None) -> str:
    return "unknown line" if location is None else f"{place_of(location)}  {location.source}".rstrip()


def bullets(lists: Mapping[str, Sequence[str]]) -> Iterator[str]:
    """Yield the lines of each list, under its title."""
    for title, items in lists.items():
        yield from ("", f"  {title}:")
        yield from (
            textwrap.fill(item, 110, initial_indent="  - ", subsequent_indent="    ") for item in items
        )

"""A report for a notebook or a browser."""

from collections.abc import Sequence
from xml.etree.ElementTree import Element, tostring

from torch_pallas.reports.explanation import Explanation, cost_of, what_of
from torch_pallas.reports.markup import add, add_lists
from torch_pallas.reports.picture import drawing
from torch_pallas.reports.text import place_of

_CELL = "text-align: left; vertical-align: top; padding: 4px 12px 4px 0"


def as_html(explanation: Explanation) -> str:
    root = Element("div")
    add(root, "h4", explanation.headline)
    if explanation.rewrites:
        table = add(root, "table")
        _row(add(table, "tr"), "th", ("line", "repair", "why", "cost"))
        for location, rewrites in explanation.by_line.items():
            for position, rewrite in enumerate(rewrites):
                row = add(table, "tr")
                if position == 0:
                    cell = add(row, "td", style=_CELL, rowspan=len(rewrites))
                    add(cell, "div", place_of(location) if location else "unknown line")
                    add(cell, "code", location.source if location else "")
                    if time := explanation.time_of(location):
                        add(cell, "div", f"estimate: {time}")
                _row(row, "td", (what_of(rewrite), rewrite.why, cost_of(rewrite)))
    lists = {layout.title: layout.orders for layout in explanation.written}
    add_lists(root, {**lists, "Schedule": explanation.schedule}, "h5")
    root.append(drawing(explanation))
    return tostring(root, "unicode", short_empty_elements=False)


def _row(row: Element, tag: str, cells: Sequence[str]) -> None:
    for cell in cells:
        add(row, tag, cell, style=_CELL)

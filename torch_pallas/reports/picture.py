"""A picture of how blocks and hardware tiles cover the last two dimensions of each operand."""

import textwrap
from dataclasses import dataclass
from xml.etree.ElementTree import Element, tostring

from torch_pallas.reports.explanation import Cover, Explanation
from torch_pallas.reports.markup import add

_COLUMNS, _MARGIN, _PITCH = 3, 16, 280
_WIDTH, _HEIGHT, _VECTOR_HEIGHT = 240, 128, 28  # of one operand's drawing
_LINE, _CHARACTERS, _TICK = 15, 38, 5
_MOST_BLOCKS, _MOST_TILES = 8, 48  # drawn along one side
_INK, _DATA, _FIRST, _PADDING, _TILE, _BLOCK = (
    "#1f2328",
    "#e3eefa",
    "#a9cbf0",
    "#fbd9b0",
    "#8c959f",
    "#0a4c95",
)


@dataclass(frozen=True)
class _Side:
    """One dimension of the drawing, in elements."""

    size: int
    block: int
    tile: int | None
    per_block: bool  # whether each block starts a tile, as on a GPU; a TPU's tiles belong to the array

    @property
    def blocks(self) -> int:
        return min(-(-self.size // self.block), _MOST_BLOCKS)

    @property
    def is_cut(self) -> bool:
        return self.blocks * self.block < self.size

    @property
    def stride(self) -> int:
        return self.tile if self.per_block and self.tile else self.block

    @property
    def extent(self) -> int:
        covered = self.blocks * self.stride
        return (
            covered if self.is_cut or not self.tile else max(covered, -(-self.size // self.tile) * self.tile)
        )

    @property
    def spans(self) -> list[tuple[int, int]]:
        """Where each block starts, and how much of it is data."""
        return [(n * self.stride, min(self.block, self.size - n * self.block)) for n in range(self.blocks)]

    @property
    def tile_edges(self) -> range:
        is_drawn = self.tile is not None and self.extent <= _MOST_TILES * self.tile
        return range(0, self.extent + 1, self.tile or 1) if is_drawn else range(0)


def as_svg(explanation: Explanation) -> str:
    return tostring(drawing(explanation), "unicode")


def drawing(explanation: Explanation) -> Element:
    root = Element("svg", {"xmlns": "http://www.w3.org/2000/svg", "role": "img", "font-family": "monospace"})
    add(root, "title", f"Blocks and tiles of {explanation.name} on {explanation.target}")
    paper, y = add(root, "rect", fill="white"), _legend(root, explanation)
    for title, layout in explanation.sections:
        y = _write(root, _MARGIN, y + _LINE // 2, [title], _COLUMNS * _CHARACTERS, "bold")
        for start in range(0, len(layout.covers), _COLUMNS):
            placed = [
                (_MARGIN + n * _PITCH, c) for n, c in enumerate(layout.covers[start : start + _COLUMNS])
            ]
            per_block = explanation.target.family == "gpu"
            top = max(_write(root, x, y + 4, _caption(cover), _CHARACTERS) for x, cover in placed) + 12
            y = max(_operand(root, x, top, cover, per_block) for x, cover in placed) + _LINE
    width = _MARGIN + _COLUMNS * _PITCH
    for element in (root, paper):
        element.attrib.update(width=str(width), height=str(y))
    root.set("viewBox", f"0 0 {width} {y}")
    return root


def _legend(root: Element, explanation: Explanation) -> int:
    y = _write(root, _MARGIN, _MARGIN // 2, [explanation.headline], _COLUMNS * _CHARACTERS, "bold") + 6
    keys = [
        ("data", _DATA, "none"),
        ("padding", _PADDING, "none"),
        ("one block", _FIRST, _BLOCK),
        ("tile", "white", _TILE),
    ]
    for position, (label, fill, stroke) in enumerate(keys):
        x = _MARGIN + 120 * position
        add(root, "rect", x=x, y=y + 5, width=18, height=11, fill=fill, stroke=stroke)
        _write(root, x + 24, y, [label], _CHARACTERS)
    return y + _LINE + 6


def _caption(cover: Cover) -> list[str]:
    tile = f", tile {cover.tile}" if cover.tile else ""
    return [f"{cover.name} ({cover.role}) {cover.array}", f"block {cover.block}{tile}", cover.notes]


def _write(root: Element, x: int, y: int, lines: list[str], width: int, weight: str = "normal") -> int:
    for line in (part for whole in lines for part in textwrap.wrap(whole, width)):
        y += _LINE
        add(root, "text", line, x=x, y=y, font_size=11, font_weight=weight, fill=_INK)
    return y


def _operand(root: Element, x: int, y: int, cover: Cover, per_block: bool) -> int:
    """Draw one operand with its corner at (x, y), and return where it ends."""
    if 0 in cover.shape or 0 in cover.block:
        return y
    sizes, blocks, tiles = (1, 1, *cover.shape), (1, 1, *cover.block), (None, None, *(cover.tile or ()))
    rows, lanes = (_Side(sizes[axis], blocks[axis], tiles[axis], per_block) for axis in (-2, -1))
    height = _HEIGHT if rows.extent > 1 else _VECTOR_HEIGHT
    across, down = _WIDTH / lanes.extent, height / rows.extent

    def box(left: int, top: int, wide: int, tall: int, **style: object) -> None:
        add(
            root,
            "rect",
            x=x + left * across,
            y=y + top * down,
            width=wide * across,
            height=tall * down,
            **style,
        )

    box(0, 0, lanes.extent, rows.extent, fill=_PADDING)
    cells = [(left, top, wide, tall) for top, tall in rows.spans for left, wide in lanes.spans]
    for position, cell in enumerate(cells):
        box(*cell, fill=_DATA if position else _FIRST)
    # Tile edges stick out, so that they show where a block's edge lies on them.
    lines = [f"M{x + edge * across:.5g} {y - _TICK}v{height + 2 * _TICK}" for edge in lanes.tile_edges]
    lines += [f"M{x - _TICK} {y + edge * down:.5g}h{_WIDTH + 2 * _TICK}" for edge in rows.tile_edges]
    if lines:
        add(root, "path", d="".join(lines), stroke=_TILE, stroke_width=0.8, fill="none")
    for left, top, _, _ in cells:
        box(left, top, lanes.block, rows.block, fill="none", stroke=_BLOCK, stroke_width=1.4)
    remarks = [f"first {rows.blocks} x {lanes.blocks} blocks"] if rows.is_cut or lanes.is_cut else []
    if any(side.tile and not side.tile_edges for side in (rows, lanes)):
        remarks.append("tiles too fine to draw")
    return _write(root, x, y + height, [", ".join(remarks)], _CHARACTERS)

"""Build HTML and SVG as trees, so that no text of the user's is ever read as markup."""

import re
from collections.abc import Mapping, Sequence
from xml.etree.ElementTree import Element, SubElement

_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def add(parent: Element, tag: str, text: str | None = None, /, **attributes: object) -> Element:
    """Append a child. An attribute such as `font_size` is written `font-size`."""
    written = {
        k.replace("_", "-"): f"{v:.5g}" if isinstance(v, float) else str(v) for k, v in attributes.items()
    }
    child = SubElement(parent, tag, written)
    child.text = None if text is None else _NOT_XML.sub("\ufffd", text)
    return child


def add_lists(parent: Element, lists: Mapping[str, Sequence[str]], heading: str = "b") -> None:
    """Append each list that has items, under its title."""
    for title, items in lists.items():
        if items:
            add(parent, heading, title)
            listed = add(parent, "ul")
            for item in items:
                add(listed, "li", item)

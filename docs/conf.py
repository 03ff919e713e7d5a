"""Sphinx's settings for the manual's site. `make docs` builds it, and fails on a broken link.

The source folder is the repository's root, so the same links work on the site and in a clone.
"""

import inspect
import re

from sphinx.application import Sphinx

from torch_pallas import compat

project = html_title = "torch_pallas"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
root_doc = "README"
include_patterns = ["*.md", "docs/*.md"]
exclude_patterns = [".*", "build"]
html_theme = "furo"
html_show_copyright = False
myst_heading_anchors = 4
smartquotes = False  # it would turn the "--" of an option into a dash

add_module_names = False
autodoc_class_signature = "separated"
autodoc_default_options = {"exclude-members": "__init__, __new__"}
autodoc_inherit_docstrings = False
autodoc_member_order = "bysource"
autodoc_typehints = "none"
napoleon_use_ivar = True

# autodoc takes a kernel for data and leaves it out, so show it the kernel's function.
vars(compat).update({name: inspect.unwrap(getattr(compat, name)) for name in compat.__all__})


def add_navigation(app: Sphinx, page: str, source: list[str]) -> None:
    """Make the sidebar from the README's tables of pages. A page that they do not list goes under "More"."""
    if page != root_doc:
        return
    tables = re.findall(r"^\| (\w+) \|.*\n((?:\|.*\n)+)", source[0].partition("\n## Manual\n")[2], re.M)
    groups = {caption: re.findall(r"^\| \[.*?\]\(([\w/]+)\.md\)", rows, re.M) for caption, rows in tables}
    groups["More"] = sorted(app.env.found_docs.difference([root_doc], *groups.values()))
    for caption, pages in groups.items():
        source[0] += "\n".join(["", "```{toctree}", ":hidden:", f":caption: {caption}", *pages, "```", ""])


def convert_docstring(
    app: Sphinx, kind: str, name: str, thing: object, options: object, lines: list[str]
) -> None:
    """Turn the Markdown of a docstring, `code` and indented examples, into reStructuredText."""
    text = re.sub(r"`([^`]+)`(?=(\w?))", lambda m: f"``{m[1]}``" + "\\ " * bool(m[2]), "\n".join(lines))
    lines[:] = re.sub(r"^(\S.*\n\n)(?= {4})", r"\1::\n\n", text, flags=re.M).split("\n")


def setup(app: Sphinx) -> None:
    app.connect("source-read", add_navigation)
    app.connect("autodoc-process-docstring", convert_docstring, priority=400)  # before napoleon

"""Run what the manual shows.

A page's `python` blocks share one namespace. A block whose first line is `# name.py` is also saved as that file,
for the `torch-pallas` commands in the page's shell blocks. A command must exit with 0, or as `# exits 1` says. A
`text` block right after a command is its output, apart from the numbers and what `...` leaves out.
`make docs` checks the links.
"""

import importlib.util
import re
import shlex
import sys
import types
from pathlib import Path

import pytest
from corpus.processes import run_python
from judges import require_judge, require_libtpu
from tools.forked import Running, command

import torch_pallas as tp

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
HAS_XLA = importlib.util.find_spec("torch_xla") is not None


def blocks(page, *languages):
    """Return each block's code, with the number of lines above it."""
    text = page.read_text()
    return [(m[2], text.count("\n", 0, m.start(2))) for m in FENCE.finditer(text) if m[1] in languages]


def commands(page):
    shell = "\n".join(code for code, _ in blocks(page, "sh", "bash", "shell", "console")).replace("\\\n", " ")
    return re.findall(r"^(?:\$ )?(?:torch-pallas|python -m torch_pallas) (.*)", shell, re.MULTILINE)


def shown_output(page, line):
    shown = re.search(re.escape(line) + r"\n```\n\n```text\n(.*?)```", page.read_text(), re.DOTALL)
    return shown[1] if shown else ""


def without_numbers(text):
    return " ".join(re.sub(r"\d[\d.]*( ([nµm]?s|[KMG]iB|[kMGT])\b)?", "#", text).split())


def save_files(page, folder):
    for code, _ in blocks(page, "python"):
        if named := re.match(r"# (\w+\.py)\n", code):
            (folder / named[1]).write_text(code)
    (folder / "examples").symlink_to(ROOT / "examples")


def run_samples(page):
    """Where torch_xla is not installed, leave out the blocks that use it, and those that need their names."""
    module, left_out = types.ModuleType("samples"), ""
    sys.modules[module.__name__] = module
    sys.path.insert(0, "")
    for code, above in blocks(page, "python"):
        if not HAS_XLA and re.search(r'import torch_xla|from torch_xla|"xla"', code):
            left_out += code
            continue
        try:
            exec(compile("\n" * above + code, str(page), "exec"), vars(module))
        except NameError as error:
            if not re.search(rf"\b{error.name}\b", left_out):
                raise
            left_out += code


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.stem
)
def test_samples_run(page, tmp_path):
    save_files(page, tmp_path)
    done = Running(run_samples, page, folder=tmp_path).wait()
    if "libtpu is not installed" in done.err[-500:]:
        require_libtpu()
    assert done.status == 0, done.err[-4000:]


@pytest.mark.parametrize(
    ("page", "line"),
    [pytest.param(p, c, id=f"{p.stem}-{n}") for p in PAGES for n, c in enumerate(commands(p))],
)
def test_commands_run(page, line, tmp_path):
    save_files(page, tmp_path)
    expected = re.search(r"# exits (\d)", line)
    done = command(*shlex.split(line, comments=True), folder=tmp_path)
    if "was only lowered" in done.out and "differs" not in done.out:
        require_judge()
    assert done.status == (int(expected[1]) if expected else 0), f"{line}\n{done.out}\n{done.err[-2000:]}"
    if not line.startswith("check"):  # what that prints depends on the compilers that are installed
        for part in shown_output(page, line).split("..."):
            assert without_numbers(part) in without_numbers(done.out)


def test_the_api_page_has_every_public_name():
    text = (ROOT / "docs" / "api.md").read_text()
    shown = re.findall(r"^\.\. auto\w+:: (?:torch_pallas\.)?(\w+)", text, re.MULTILINE)
    assert [name for name in tp.__all__ if name not in shown] == []


def test_the_benchmarks_start_with_nothing_on_the_path():
    script = Path(__file__).parent.parent / "benchmarks" / "run.py"
    assert "first_call" in run_python(script, "--help", PYTHONPATH=None)

"""Logging, the profiler, editors and type checkers."""

import inspect
import logging
import pydoc
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from corpus.kernels import unaligned_blocks
from corpus.processes import run_python
from corpus.small import apply

import torch_pallas as tp


@tp.kernel(name="tools::triple")
def triple(x, *, by: float = 3.0):
    """Multiply by three."""
    return apply(lambda x: x * by, x)


def test_repairs_and_compilations_are_logged_and_nothing_is_printed(caplog, capsys):
    with caplog.at_level(logging.DEBUG, "torch_pallas"):
        rewrites = tp.lower(tp.kernel(unaligned_blocks), (torch.empty(30, 300),)).rewrites
        triple(torch.ones(3), by=5.0)
    assert rewrites and all(str(rewrite) in caplog.text for rewrite in rewrites)
    assert "Compiling triple for cpu took" in caplog.text
    assert capsys.readouterr().out == ""


def test_the_profiler_names_the_kernel_forward_and_backward():
    x = torch.ones(8, 128, requires_grad=True)
    triple(x).sum().backward()

    def calls(step):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            step()
        return sum(event.name == "tools::triple" for event in profile.events())

    y = triple(x).sum()
    assert calls(lambda: triple(x.detach())) and calls(lambda: triple(x)) and calls(y.backward)


def test_a_kernel_keeps_its_name_signature_docstring_and_source():
    assert (triple.__name__, triple.__module__, inspect.getdoc(triple)) == (
        "triple",
        __name__,
        "Multiply by three.",
    )
    assert str(inspect.signature(triple)) == "(x, *, by: float = 3.0)"
    assert "x * by" in inspect.getsource(triple)
    assert "Multiply by three." in pydoc.render_doc(triple)


def test_importing_loads_neither_pytest_nor_dynamo():
    source = """
        import sys
        import torch_pallas as tp
        print(tp.testing.assert_matches.__name__, [name for name in ("pytest", "torch._dynamo") if name in sys.modules])
    """
    assert run_python(source).strip() == "assert_matches []"


def test_mypy_sees_a_kernels_parameters(tmp_path):
    pytest.importorskip("mypy")
    assert (Path(tp.__file__).parent / "py.typed").is_file()
    lines = [
        "import torch_pallas as tp",
        "@tp.kernel",
        "def plain(x: object, eps: float = 0.1) -> object: ...",
        "@tp.kernel(name='a::b')",
        "def named(x: object, *, block: int) -> object: ...",
        "plain(1, eps=0.5), named(1, block=8), plain.backward, tp.testing.assert_matches",
        "plain(1, eps='small')",
        "named(1, blocks=8)",
    ]
    (tmp_path / "use.py").write_text("\n".join(lines))
    # Reading torch and JAX would take mypy a minute.
    settings = f"[mypy]\nmypy_path = {Path(tp.__file__).parents[1]}\nfollow_imports = silent\n"
    (tmp_path / "mypy.ini").write_text(settings + "no_site_packages = True\ndisable_error_code = empty-body")
    done = subprocess.run(
        [sys.executable, "-m", "mypy", "use.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert {line.split(":")[1] for line in done.stdout.splitlines() if ": error:" in line} == {"7", "8"}, (
        done.stdout
    )

"""Half a minute of generated kernels on each lane, and proof that the comparison can fail."""

import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from fuzz import hazards
from fuzz.bodies import Block, Code
from fuzz.checks import Check, outcomes, shrunk
from fuzz.kernels import Kernel, Operand

COUNT = 16
WHOLE = (("pinned", 0), ("pinned", 0))
COPY = Code("out0[...] += x0[...]")


def test_generated_kernels_agree_with_the_oracle(tmp_path):
    # The lanes have different Pythons, and so different kernels.
    first = 36 * sys.version_info.minor + 16  # half of them are hazards
    command = [sys.executable, Path(__file__).with_name("run.py"), "--out", tmp_path, "--shrink=0"]
    done = subprocess.run([*command, f"--count={COUNT}", f"--first={first}"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-2000:]
    # Refusals are allowed, but not so many that little is compared.
    assert sum(map(int, re.findall(r"(\d+) agrees", done.stdout))) >= 0.8 * 3 * COUNT, done.stdout


@pytest.mark.slow
def test_generated_steps_agree_with_the_oracle_when_merged(tmp_path):
    command = [sys.executable, Path(__file__).with_name("run.py"), "--out", tmp_path, "--shrink=0", "--steps"]
    chosen = ["--only-optimized", "--count=40", f"--first={100 * sys.version_info.minor}"]
    done = subprocess.run([*command, *chosen], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-2000:]


def with_body(*statements, wrappers=()):
    operands = [(Operand(name, "float32", 2, WHOLE),) for name in ("x0", "out0")]
    return Kernel(0, (2,), (0, 0, 0, 0), 4, *operands, (), Block("", statements), wrappers)


# Only the oracle passes `interpret`, so these kernels mean one thing to it and another to us.
PLANTED = {
    "result": Code("out0[1, :] += 0.01 * interpret"),
    "gradient": Code("out0[1, :] += x0[0, :] if interpret else lax.stop_gradient(x0[0, :])"),
}


@pytest.mark.parametrize("what", PLANTED)
def test_a_planted_difference_is_found(what):
    [outcome] = outcomes(with_body(COPY, PLANTED[what]).source, [Check("cpu", gradient=True)])
    assert outcome.kind == "wrong" and outcome.detail.startswith(what)


def test_a_kernel_that_disagrees_shrinks_to_its_cause():
    kernel = with_body(COPY, PLANTED["result"], wrappers=("jit",))
    [outcome] = outcomes(kernel.source, [Check("cpu")])
    assert shrunk(kernel, outcome)[0] == replace(with_body(PLANTED["result"]), grid=(1,))


def test_the_oracle_and_the_kernels_do_not_use_the_library():
    for name in ("oracle.py", "kernels.py", "bodies.py", "steps.py", "hazards.py"):
        assert not re.search(
            r"(import|from) (torch|fuzz\.checks)", Path(__file__).with_name(name).read_text()
        )


@pytest.mark.parametrize(("seed", "target"), [(172, "sm90"), (493, "v3")])
def test_a_store_that_data_misplaces_has_a_backward_in_simulation(seed, target):
    (outcome,) = outcomes(hazards.generate(seed).source, [Check(target, gradient=True)])
    assert outcome.kind == "agrees", outcome

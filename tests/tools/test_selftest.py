"""`torch-pallas selftest`."""

import dataclasses
import importlib.util
import os

import pytest
import torch
from corpus.processes import run_python
from judges import judged
from tools.forked import Running, command

import torch_pallas as tp
from torch_pallas import cli
from torch_pallas.cli.selftest import cases
from torch_pallas.cli.selftest.timing import Timing

REPAIRED = {"update_in_place", "rms_norm", "ragged_vector", "running_sum", "lookup"}


def results(done):
    return {(row["case"], row["way"]): row for row in done.json["results"]}


def aborting(x):
    os.abort()


def with_broken_kernels():
    sound = next(case for case in cases.CASES if case.name == "manual_copy")
    cases.CASES.append(dataclasses.replace(sound, name="aborts", function=aborting))
    cases.CASES.append(dataclasses.replace(sound, name="wrong", native=torch.abs))
    return cli.main(["selftest", "--device", "CPU", "--json", "--only", "aborts,wrong", "add"])


def test_an_abort_and_a_wrong_value_fail_their_own_rows(tmp_path):
    done = Running(with_broken_kernels, folder=tmp_path).wait()
    rows = results(done)
    assert done.status == 1 and done.json["ok"] is False
    assert (
        "aborted" in rows["aborts", "forward"]["error"]
        and "worst element" in rows["wrong", "forward"]["error"]
    )
    assert all(rows["add", way]["ok"] for way in ("forward", "backward", "timed"))
    timing = rows["add", "timed"]["timing"]
    assert timing.pop("estimated_for") == "v5e" and len(timing) == 3 and min(timing.values()) > 0
    assert done.json["chip"]["target"] == "cpu" and done.json["versions"]["torch"] in torch.__version__


def test_it_says_when_xla_is_the_cpu(xla, tmp_path):
    done = command("selftest", "--device", "xla", "--only", "manual_copy", folder=tmp_path)
    assert done.status == 0 and "torch_xla's CPU device" in done.out and "ok: all 1 passed" in done.out


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_a_device_that_is_not_there_fails_with_the_reason(tmp_path):
    done = command("selftest", "--device", "cuda", folder=tmp_path)
    assert done.status == 1 and done.out.count("torch sees no GPU") == 1 and "CUDA graph" in done.out


def test_the_estimate_is_held_against_the_time_only_on_its_own_chip():
    timing = Timing(50e-6, 40e-6, 45e-6, "v5e")
    assert [*map(timing.estimate_on, ("v5e", "cpu"))] == ["45 us, 0.90 of the time", "45 us on a v5e"]


def test_a_wrong_name_is_a_wrong_call(tmp_path):
    done = command("selftest", "--only", "rmsnorm", folder=tmp_path)
    assert done.status == 2 and "rms_norm" in done.err


def test_the_devices_are_not_hidden_from_it():
    script = """
        import os, runpy, sys, importlib.util
        spec = importlib.util.find_spec("torch_pallas")
        offline = runpy.run_path(os.path.join(spec.submodule_search_locations[0], "_private", "offline.py"))
        for words in (["selftest"], ["doctor"]):
            sys.argv = ["torch-pallas", *words]
            offline["prepare_if_command"]()
            print(repr(os.environ["CUDA_VISIBLE_DEVICES"]))
    """
    assert run_python(script, CUDA_VISIBLE_DEVICES="3").split() == ["'3'", "''"]


@pytest.mark.parametrize("case", cases.CASES, ids=lambda case: case.name)
def test_a_tpu_takes_each_kernel_and_only_some_need_repairs(case):
    lowered = tp.lower(case.kernel(), case.tensors("meta"), target="v5e")
    assert lowered.payloads and bool(lowered.rewrites) == (case.name in REPAIRED)
    judged(lowered)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["v4", "v6e", "sm80", "sm90"])
@pytest.mark.parametrize("case", cases.CASES, ids=lambda case: case.name)
def test_each_kernel_and_its_backward_are_accepted(case, target):
    for backward in {False, cases.BACKWARD in case.ways}:
        judged(tp.lower(case.kernel(), case.tensors("meta"), target=target, backward=backward))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["cpu", *["xla"] * bool(importlib.util.find_spec("torch_xla"))])
def test_the_whole_of_it_passes(kind, tmp_path):
    done = command("selftest", "--device", kind, "--json", folder=tmp_path)
    assert done.status == 0 and len(results(done)) > 25, done.out

"""`torch-pallas doctor`."""

import importlib.metadata
import json
import sys
import warnings

import pytest
import torch
from packaging.version import Version
from tools.forked import Running, command

import torch_pallas as tp
from torch_pallas import cli
from torch_pallas._private import combinations, hardware, patches
from torch_pallas.backends import tpu
from torch_pallas.backends.place import family_of
from torch_pallas.errors import CompileError
from torch_pallas.targets import TARGETS

XLA_PINS = [
    'libtpu==0.0.21; extra == "tpu"',
    'jax==0.7.1; extra == "pallas"',
    'triton==1.0; extra == "other"',
]
PINS = {"torch_xla": XLA_PINS, "jax": ['libtpu==0.0.20.*; extra == "tpu"', "numpy>=1.26"]}


def fixes(**versions):
    packages = {
        name.replace("_", "-"): combinations.Package(Version(version), PINS.get(name, ()))
        for name, version in versions.items()
    }
    return [problem.fix for problem in combinations.problems(packages)]


@pytest.mark.parametrize(
    ("versions", "expected"),
    [
        (
            {
                "torch": "2.9.1+cpu",
                "torch_xla": "2.9.0",
                "jax": "0.7.1",
                "libtpu": "0.0.21",
                "triton": "3.5.1",
            },
            [],
        ),
        ({"torch": "2.15.0", "torch_tpu": "0.2.0", "libtpu": "0.0.54"}, []),
        ({"torch": "2.9.0a0", "jax": "0.6.2"}, ['pip install "jax>=0.7.1"']),
        ({"torch": "2.10.0", "torch_xla": "2.9.0"}, ['pip install "torch==2.9.*"']),
        ({"torch_xla": "2.9.0", "libtpu": "0.0.55"}, ['pip install "libtpu==0.0.21"']),
        ({"torch_tpu": "0.2.0", "libtpu": "0.0.53.3"}, ['pip install "libtpu==0.0.55"']),
        ({"torch_tpu": "0.2.0", "torch_xla": "2.9.0"}, ["pip uninstall torch-xla"]),
        ({"jax": "0.13.0"}, ['pip install "jax<0.12.3"']),
        (
            {"triton": "3.5.1", "pytorch_triton_rocm": "3.5.1"},
            [
                'pip uninstall triton pytorch-triton-rocm, and install "pytorch-triton-rocm==3.5.1" '
                "again from where torch came"
            ],
        ),
    ],
)
def test_bad_combinations_come_with_their_fix(versions, expected):
    assert fixes(**versions) == expected


def test_a_libtpu_that_is_older_than_jaxs_own_is_a_problem_for_tpus():
    def found(libtpu):
        jax = combinations.Package(Version("0.12.1"), ['libtpu==0.0.53.*; extra == "tpu"'])
        return list(combinations.problems({"jax": jax, "libtpu": combinations.Package(Version(libtpu))}))

    assert [(p.fix, p.family) for p in found("0.0.42")] == [('pip install "libtpu>=0.0.53"', "tpu")]
    assert found("0.0.53.3") == found("0.0.55") == []


def test_every_patch_that_matters_is_found_in_this_stack():
    assert patches.missing(load=True) == []


def with_faults(folder, command):
    """An old libtpu's metadata, and a JAX that has lost an attribute."""
    from jax._src import tpu_custom_call

    sys.path.insert(0, str(folder))
    del tpu_custom_call.get_ir_version
    if command:
        return cli.main(command)
    for target in ("cpu", "v5e", "v4"):
        with warnings.catch_warnings(record=True) as given:
            warnings.simplefilter("always")
            tp.lower(tp.kernel(lambda x: x + 1), (torch.ones(8),), target=target)
        print(json.dumps([str(w.message) for w in given if w.category is tp.KernelWarning]))
    return 0


def test_doctor_and_the_first_call_tell_of_a_bad_pair_and_of_a_missing_patch(tmp_path):
    (tmp_path / "libtpu-0.0.17.dist-info").mkdir()
    (tmp_path / "libtpu-0.0.17.dist-info" / "METADATA").write_text("Name: libtpu\nVersion: 0.0.17\n")
    said = Running(with_faults, tmp_path, ["doctor", "--quick"], folder=tmp_path).wait().out
    assert "get_ir_version" in said and "writes kernels for libtpu" in said
    done = Running(with_faults, tmp_path, None, folder=tmp_path).wait()
    on_cpu, on_tpu, again = done.out.splitlines()
    assert "get_ir_version" in on_cpu and "0.0.17" not in on_cpu
    assert "writes kernels for libtpu" in on_tpu and again == "[]"


def test_gpus_are_read_from_the_systems_files(tmp_path):
    files = {
        "proc/driver/nvidia/gpus/0/information": "Model: \t NVIDIA H100 80GB HBM3\nIRQ: 1",
        "proc/driver/nvidia/gpus/1/information": "Model: \t NVIDIA L4\n",
        "sys/class/kfd/kfd/topology/nodes/0/properties": "gfx_target_version 0\n",
        "sys/class/kfd/kfd/topology/nodes/1/properties": "gfx_target_version 90402\n",
    }
    assert hardware.gpus(str(tmp_path)) == []
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    assert hardware.gpus(str(tmp_path)) == [("cuda", "sm90"), ("cuda", "NVIDIA L4"), ("rocm", "gfx942")]


def test_versions_and_targets(tmp_path):
    done = command("doctor", "--quick", "--json", folder=tmp_path)
    assert done.status == 0 and done.json["versions"]["jax"] == importlib.metadata.version("jax")
    usable = {name: family_of(target).unavailable(target) is None for name, target in TARGETS.items()}
    assert {name: row["compiles"] for name, row in done.rows.items()} == usable
    assert done.rows["cpu"]["runs"]


def doctor_on_a_broken_tpu_machine():
    def refuse(module, target):
        raise CompileError("libtpu does not start")

    sys.modules["triton"] = None
    tpu.unavailable, tpu.compile = lambda target: None if target.name == "v4" else "too old", refuse
    hardware.tpu, combinations.installed = lambda: "v4", dict
    return cli.main(["doctor"])


def test_a_compiler_is_really_tried_and_a_missing_runtime_is_named(tmp_path):
    text = " ".join(Running(doctor_on_a_broken_tpu_machine, folder=tmp_path).wait().out.split())
    assert "cpu yes yes" in text and "v4 no no none" in text and "v4: libtpu does not start" in text
    assert "pip install triton" in text and 'Fix: pip install ".[xla]"' in text

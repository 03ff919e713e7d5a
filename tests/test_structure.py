"""The rules that docs/architecture.md states."""

import ast
import re
from pathlib import Path

import pytest

import torch_pallas

ROOT = Path(torch_pallas.__file__).parent
SOURCES = [path for path in ROOT.rglob("*.py") if path.parent != ROOT or not path.name.startswith("__")]
LAYERS = [
    *("errors", "environment", "targets", "native", "progress", "comparison", "caches", "_private"),
    *("ir", "schedule", "costs", "executor", "rewrites", "layouts"),
    *("autograd", "backends", "reports", "bridge", "sharding", "compat", "testing", "cli"),
]
BRIDGE_LAYERS = [
    *("clearing", "simulation", "keys", "forks", "adapters", "traces", "plan"),
    *("tuning", "planning", "graphs", "calls", "kernel", "offline"),
]
PRIVATE = re.compile(r"(jax|jaxlib|torch|torch_xla|torch_tpu|triton)(\.\w+)*\._[A-Za-z]")


def package_of(path, folder=ROOT):
    return path.relative_to(folder).parts[0].removesuffix(".py")


def dotted_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute):
            yield ast.unparse(node)


@pytest.mark.parametrize("package, layers", [((), LAYERS), (("bridge",), BRIDGE_LAYERS)])
def test_each_package_imports_only_from_those_before_it(package, layers):
    folder, prefix = ROOT.joinpath(*package), ".".join(("torch_pallas", *package, ""))
    upward = [
        f"{path.relative_to(ROOT)} imports {name}"
        for path in SOURCES
        if path.is_relative_to(folder) and path != folder / "__init__.py"
        for name in dotted_names(path)
        if name.startswith(prefix)
        and name.removeprefix(prefix).split(".")[0] in layers[layers.index(package_of(path, folder)) + 1 :]
    ]
    assert not upward


def test_private_upstream_names_stay_in_one_package():
    outside = [path for path in SOURCES if package_of(path) != "_private"]
    assert not [
        f"{path.relative_to(ROOT)}: {name}"
        for path in outside
        for name in dotted_names(path)
        if PRIVATE.match(name)
    ]


def test_common_type_names_have_one_meaning():
    defined = re.compile(r"^(?:class (Value|Rule|Step|Site)\b|(Value|Rule|Step|Site) = )", re.MULTILINE)
    names = ["".join(found) for path in SOURCES for found in defined.findall(path.read_text())]
    assert sorted(names) == ["Rule", "Site", "Step", "Value"]

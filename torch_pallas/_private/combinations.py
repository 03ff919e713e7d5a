"""The installed packages, and the combinations of them that are known not to work."""

import importlib.metadata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

PACKAGES = ("torch", "jax", "jaxlib", "libtpu", "triton", "torch-xla", "torch-tpu")
_OTHER_NAMES = ("libtpu-nightly", "triton-rocm", "pytorch-triton", "pytorch-triton-rocm")
_FAMILIES = {"libtpu": "tpu", "torch-xla": "tpu", "torch-tpu": "tpu", "triton": "gpu"}
_OLDEST = {"torch": "2.9", "jax": "0.7.1", "libtpu": "0.0.21", "triton": "3.5"}
FIRST_UNTESTED_JAX = "0.12.3"  # pyproject.toml has the same bound
# The extras under which torch_xla pins the libtpu and the JAX that it was built with.
_EXTRAS = ("", "tpu", "pallas")


@dataclass(frozen=True)
class Package:
    version: Version
    requirements: Sequence[str] = ()


@dataclass(frozen=True)
class Problem:
    what: str
    fix: str  # a command
    family: str | None = None  # of the only targets that it affects


def installed() -> dict[str, Package]:
    versions = {}
    for name in (*PACKAGES, *_OTHER_NAMES):
        try:
            distribution = importlib.metadata.distribution(name)
        except importlib.metadata.PackageNotFoundError:
            continue
        versions[name] = Package(Version(distribution.version), distribution.requires or ())
    return versions


def problems(packages: Mapping[str, Package]) -> Iterator[Problem]:
    versions = {name: package.version for name, package in packages.items()}
    for name, oldest in _OLDEST.items():
        if name in versions and versions[name].release < Version(oldest).release:
            yield Problem(
                f"{name} {versions[name]} is too old.", f'pip install "{name}>={oldest}"', _FAMILIES.get(name)
            )
    if {"torch-xla", "torch-tpu"} <= versions.keys():
        yield Problem(
            "torch-xla and torch-tpu are both installed, and a TPU has one owner.",
            "pip uninstall torch-xla",
            "tpu",
        )
    if {"libtpu", "libtpu-nightly"} <= versions.keys():
        yield Problem(
            "libtpu and libtpu-nightly overwrite each other's files.",
            "pip uninstall libtpu-nightly libtpu && pip install libtpu",
            "tpu",
        )
    for own in (name for name in _OTHER_NAMES if "triton" in name and {name, "triton"} <= versions.keys()):
        yield Problem(
            f"triton and {own}, which torch brings, overwrite each other's files.",
            f'pip uninstall triton {own}, and install "{own}=={versions[own]}" again from where torch came',
            "gpu",
        )
    if "jax" in versions and versions["jax"].release >= Version(FIRST_UNTESTED_JAX).release:
        yield Problem(
            f"jax {versions['jax']} is newer than any that is tested.",
            f'pip install "jax<{FIRST_UNTESTED_JAX}"',
        )
    torch, xla = versions.get("torch"), versions.get("torch-xla")
    if torch and xla and torch.release[:2] != xla.release[:2]:
        series = f"{xla.major}.{xla.minor}"
        yield Problem(
            f"torch-xla {xla} was built for torch {series}, not for {torch}.",
            f'pip install "torch=={series}.*"',
        )
    if (
        versions.get("torch-tpu") == Version("0.2.0")
        and len(versions.get("libtpu", Version("0")).release) > 3
    ):
        yield Problem(
            f"torch-tpu 0.2.0 rejects the four-part version of libtpu {versions['libtpu']} as it starts.",
            'pip install "libtpu==0.0.55"',
            "tpu",
        )
    libtpu = versions.get("libtpu") or versions.get("libtpu-nightly")
    wanted = libtpu_for(packages["jax"].requirements) if "jax" in packages else None
    if libtpu and wanted and libtpu.release < wanted.release:
        yield Problem(
            f"jax {versions['jax']} writes kernels for libtpu {wanted} or later, and {libtpu} is installed.",
            'pip install "jax==0.7.1"' if xla else f'pip install "libtpu>={wanted}"',
            "tpu",
        )
    for name in ("torch", "torch-xla", "torch-tpu"):
        yield from _unmet(name, packages)


def libtpu_for(requirements: Sequence[str]) -> Version | None:
    """Return the libtpu that JAX's `tpu` extra pins, from JAX's requirements."""
    pins = (pin for r in map(Requirement, requirements) if r.name == "libtpu" for pin in r.specifier)
    return min((Version(pin.version.removesuffix(".*")) for pin in pins), default=None)


def _unmet(name: str, packages: Mapping[str, Package]) -> Iterator[Problem]:
    for requirement in map(Requirement, packages[name].requirements if name in packages else ()):
        other, marker = packages.get(canonicalize_name(requirement.name)), requirement.marker
        applies = marker is None or any(marker.evaluate({"extra": extra}) for extra in _EXTRAS)
        if other and applies and not requirement.specifier.contains(other.version, prereleases=True):
            wanted = f"{requirement.name}{requirement.specifier}"
            yield Problem(
                f"{name} {packages[name].version} needs {wanted}, and {other.version} is installed.",
                f'pip install "{wanted}"',
                _FAMILIES.get(requirement.name) or _FAMILIES.get(name),
            )

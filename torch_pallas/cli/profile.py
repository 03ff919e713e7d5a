"""`torch-pallas profile`."""

import argparse
import operator
from collections.abc import Generator

from torch_pallas.bridge.offline.lowered import lower
from torch_pallas.cli.accounts import accounts_of
from torch_pallas.cli.arguments import Invocation
from torch_pallas.cli.request import modelled_targets
from torch_pallas.cli.supervisor import Stage
from torch_pallas.costs.estimate import BOUNDS, Part
from torch_pallas.reports import Profile

_OF_WHOLE = (
    "method",
    "seconds",
    "flops",
    "hbm_bytes",
    "argument_bytes",
    "output_bytes",
    "temp_bytes",
    "peak_bytes",
)
_OF_PART = ("name", "is_kernel", "runs", "steps", "seconds", "flops", "hbm_bytes", "bound")


def run(options: argparse.Namespace) -> int:
    accounts = accounts_of(options, modelled_targets(options.target or ["v5e"]), _profiled)
    return accounts.show(
        repr, _as_json, accounts.draw("Profile", operator.attrgetter("svg"), Profile._repr_html_)
    )


def _profiled(options: argparse.Namespace, call: Invocation, target: str) -> Generator[Stage, None, Profile]:
    yield Stage(f"estimating for {target}")
    return lower(*call.abstract, target=target, backward=options.backward).estimate()


def _as_json(profile: Profile | None) -> dict[str, object]:
    facts = {
        name: profile and getattr(profile, name) for name in (*_OF_WHOLE, "accuracy", "assumptions", "advice")
    }
    return {**facts, "kernels": profile and [*map(_part_as_json, profile.kernels)]}


def _part_as_json(part: Part) -> dict[str, object]:
    return {
        **{name: getattr(part, name) for name in _OF_PART},
        "busy": {bound: part.busy.get(bound, 0.0) for bound in BOUNDS},
        "file": part.location and part.location.file,
        "line": part.location and part.location.line,
    }

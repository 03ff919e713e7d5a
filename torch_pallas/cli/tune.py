"""`torch-pallas tune`."""

import argparse
from collections.abc import Generator, Mapping
from dataclasses import replace

import torch

from torch_pallas.bridge.offline.tune import request_for
from torch_pallas.bridge.tuning import running
from torch_pallas.bridge.tuning.search import Request, Status, search
from torch_pallas.cli.accounts import accounts_of
from torch_pallas.cli.arguments import Invocation
from torch_pallas.cli.devices import OPENING, opened
from torch_pallas.cli.request import WrongCall, modelled_targets
from torch_pallas.cli.supervisor import Stage
from torch_pallas.cli.tensors import filled
from torch_pallas.errors import KernelError
from torch_pallas.reports.tuning import Tuning

_OF_TUNING = ("method", "best", "seconds", "reference", "judge", "notes")


def run(options: argparse.Namespace) -> int:
    if options.device and options.target:
        raise WrongCall("--device times on this machine's own chip, so it takes no --target.")
    targets = (
        [options.device] if options.device else modelled_targets(options.target or ["v5e"], also=("cpu",))
    )
    return accounts_of(options, targets, _tuned, fresh=bool(options.device)).show(repr, _as_json)


def _tuned(options: argparse.Namespace, call: Invocation, target: str) -> Generator[Stage, None, Tuning]:
    if options.device:
        yield OPENING
    steps = search(_request(options, call, target))
    while isinstance(step := running.advanced(steps), Status):
        yield Stage(f"{step.doing} for {target}", count=(step.done, step.total))
    # The user's own objects cannot be unpickled outside this process.
    trials = tuple(replace(trial, statics=_plain(trial.statics)) for trial in step.trials)
    return replace(step, trials=trials, reference=_plain(step.reference))


def _request(options: argparse.Namespace, call: Invocation, target: str) -> Request:
    device, chip = opened(options.device) if options.device else (None, target)
    if not call.kernel.definition.tune:
        raise WrongCall(
            f"{options.kernel} has no tune= of its own.",
            remedy="Pass a space, as in --space block=128,256,512.",
        )
    generator = torch.Generator().manual_seed(0)
    given = [
        filled(t, t.fill, generator) if t.fill and not t.dtype.is_floating_point else None
        for t in call.tensors
    ]
    try:
        return request_for(
            *call.given([tensor.meta for tensor in call.tensors]),
            None,
            chip,
            options.backward,
            options.tolerance,
            device=device,
            given=given,
        )
    except KernelError as error:
        raise WrongCall(error.summary, remedy=error.remedy) from None


class _Named(str):
    """A static that JSON has no form for."""

    def __repr__(self) -> str:
        return str(self)


def _plain(statics: Mapping[str, object]) -> dict[str, object]:
    def plain(value: object) -> object:
        if isinstance(value, tuple | list):
            return tuple(map(plain, value))
        is_plain = value is None or type(value) in (bool, int, float, str)
        return value if is_plain else _Named(getattr(value, "__name__", value))

    return {name: plain(value) for name, value in statics.items()}


def _as_json(tuning: Tuning | None) -> dict[str, object]:
    facts = {name: tuning and getattr(tuning, name) for name in _OF_TUNING}
    return {**facts, "trials": tuning and [vars(trial) for trial in tuning.trials]}

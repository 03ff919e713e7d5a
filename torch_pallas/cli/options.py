"""The command line's grammar."""

import argparse
import math
import os
import re
from collections.abc import Sequence
from typing import NoReturn

import torch_pallas
from torch_pallas.cli import budgets
from torch_pallas.cli.request import WrongCall

_EXAMPLES = """\
arguments:
  "f32[1280, 256]"   a tensor of random values; also bf16[8x128] or torch.int64[]
  "i32[64]=0..9"     random values from 0 to 9; also =1,5,9  =0  =arange  =randperm
  "ids=@ids.pt"      a tensor from a .pt or .npy file, or integers from a .json, .csv or .txt file
  eps=1e-6           a static value: a Python literal, true, none, bf16, jax.nn.relu or a word
"""
_DEVICES = ["xla", "tpu", "cuda", "cpu"]
_LISTED = re.compile(r"\w+=[^\[]*,.*")
_TARGET = re.compile(r"(v\d\w*|sm_?\d+\w?|gfx\w+|cpu|tpu|gpu|all)([:,].*)?", re.IGNORECASE)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise WrongCall(message, remedy=f"See `{self.prog} --help`.")


def parse(words: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(
        prog="torch-pallas", description="Check Pallas kernels for chips that you need not have."
    )
    parser.add_argument("--version", action="version", version=f"torch-pallas {torch_pallas.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str, epilog: str | None = _EXAMPLES) -> argparse.ArgumentParser:
        style = argparse.RawDescriptionHelpFormatter
        own = commands.add_parser(
            name, help=summary, description=summary, epilog=epilog, formatter_class=style
        )
        own.add_argument("--json", action="store_true", help="print one JSON object, and nothing else")
        own.add_argument(
            "--timeout",
            type=_positive,
            default=os.environ.get("TORCH_PALLAS_COMPILE_TIMEOUT", "120"),
            metavar="SECONDS",
            help="how long one compilation or simulation may take (default: %(default)s)",
        )
        own.set_defaults(command=name)
        return own

    check = command("check", "compile a kernel for each target, and simulate it against the reference")
    _add_kernel(check, "every target that has a judge here", "check the backward too")
    check.add_argument("--compile-only", action="store_true", help="make no inputs and simulate nothing")
    check.add_argument("--allow-unwritten", action="store_true", help="skip results that are never written")
    check.add_argument(
        "--tolerance", type=_tolerance, help="relative to the largest value (default: by dtype)"
    )
    check.add_argument("--seed", type=_seed, default=0, help="for the random inputs")
    check.add_argument(
        "--max-time", type=budgets.seconds, metavar="TIME", help="fail above this estimate, such as 2ms"
    )
    check.add_argument(
        "--max-temp",
        type=budgets.size,
        metavar="SIZE",
        help="fail above this much temporary memory, such as 1GiB",
    )
    check.add_argument(
        "--max-on-chip", type=budgets.size, metavar="SIZE", help="fail above this much VMEM or shared memory"
    )
    explain = command("explain", "show each repair beside its source line, and how blocks cover the operands")
    _add_kernel(explain, "v5e", "explain the backward instead")
    explain.add_argument("--svg", metavar="FILE", help="write the picture of blocks and hardware tiles")
    explain.add_argument("--html", metavar="FILE", help="write the whole report as a page")
    profile = command("profile", "estimate where a kernel's time goes, and say what to change")
    _add_kernel(profile, "v5e", "profile the backward instead")
    profile.add_argument("--svg", metavar="FILE", help="write the picture of each unit's time")
    profile.add_argument("--html", metavar="FILE", help="write the whole report as a page")
    tune = command("tune", "choose a kernel's static arguments, by estimate or by timing")
    _add_kernel(tune, "v5e", "count the backward too")
    tune.add_argument(
        "--space",
        action="append",
        metavar="NAME=VALUES",
        help="values to try, as in bm=128,256 bn=128,256 (default: the kernel's own tune=)",
    )
    tune.add_argument("--device", type=str.lower, choices=_DEVICES, help="time on this device instead")
    tune.add_argument("--tolerance", type=_tolerance, help="between candidates' results (default: by dtype)")
    doctor = command("doctor", "list the installed versions, the usable targets and what to fix", None)
    doctor.add_argument("--quick", action="store_true", help="go by versions, with no trial compilation")
    selftest = command("selftest", "run a spread of kernels on this machine's device, and report", None)
    selftest.add_argument(
        "--device",
        type=str.lower,
        choices=_DEVICES,
        help="default: the accelerator, if any",
    )
    selftest.add_argument(
        "--only", nargs="+", action="extend", metavar="KERNEL", help="run these kernels alone"
    )
    if words and words[0] in commands.choices:
        # Only a parser with no subcommands lets options and arguments come in any order.
        return commands.choices[words[0]].parse_intermixed_args(_spelled_out(words[1:]))
    return parser.parse_args(words)


def _add_kernel(parser: argparse.ArgumentParser, default: str, backward: str) -> None:
    parser.add_argument("kernel", help="file.py:name or package.module:name; a kernel or a JAX function")
    parser.add_argument(
        "arguments", nargs="*", default=[], help="the kernel's arguments, in order or as name=value"
    )
    parser.add_argument(
        "--target",
        "--targets",
        "-t",
        action="append",
        help=f"one or more of v5e, sm90 ..., or tpu, gpu or all (default: {default})",
    )
    parser.add_argument("--backward", action="store_true", help=backward)


def _spelled_out(words: Sequence[str]) -> list[str]:
    """Let `--target` and `--space` take the like words that follow them, and let `-1e-3` be an argument."""
    spelled, is_listing, is_in_space = [], False, False
    for previous, word in zip(["", *words], words):
        if is_listing and _TARGET.fullmatch(word):
            spelled.append(f"--target={word}")
            continue
        if is_in_space and _LISTED.fullmatch(word):
            spelled.append(f"--space={word}")
            continue
        is_in_space = previous == "--space"
        is_listing = previous in ("--target", "--targets", "-t")
        spelled.append(f" {word}" if re.match(r"-([\d.]|inf$)", word) else word)
    return spelled


def _positive(text: str) -> float:
    if not 0 < _number(text) < 1e6:
        raise argparse.ArgumentTypeError(f"{text.strip()!r} is not a number of seconds")
    return float(text)


def _tolerance(text: str) -> float:
    if not 0 <= _number(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text.strip()!r} is not a number from 0 up")
    return float(text)


def _seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**63:
        raise argparse.ArgumentTypeError(f"{text.strip()!r} is not a whole number from 0 to 2**63 - 1")
    return int(text)


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan

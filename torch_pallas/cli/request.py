"""The targets that a command line names, and the error for an invalid command line."""

from collections.abc import Sequence

from torch_pallas.backends import judges
from torch_pallas.costs.chips import CHIPS
from torch_pallas.errors import KernelError
from torch_pallas.targets import TARGETS, Target, find_target


class WrongCall(KernelError):
    """The command line is at fault, not the kernel."""


def unavailable(name: str) -> str | None:
    """Why nothing here can judge for the target called `name`, or None."""
    best = judges.best_for(find_target(name))
    return None if best.judge else best.caveat


def chosen_targets(words: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Return the targets that were asked for, and why each other member of a group such as `tpu` is left out."""
    chosen, skipped = [], {}
    for word in (part.strip().lower() for whole in words for part in whole.split(",")):
        group = [target.name for target in TARGETS.values() if word in ("all", target.family)]
        reasons = {name: reason for name in group if (reason := unavailable(name))}
        usable = [name for name in group if name not in reasons]
        skipped.update(reasons)
        # A group with nothing installed must fail, and not pass by checking nothing.
        chosen += usable or group or [_spelling(word)]
    return list(dict.fromkeys(chosen)), {name: why for name, why in skipped.items() if name not in chosen}


def modelled_targets(words: Sequence[str], also: Sequence[str] = ()) -> list[str]:
    """Return the targets that were asked for. An estimate needs no compiler, so a group has all that have a model."""
    chosen = []
    for word in (part.strip().lower() for whole in words for part in whole.split(",")):
        group = [name for name, target in TARGETS.items() if name in CHIPS and word in ("all", target.family)]
        chosen += group or [_spelling(word)]
    for name in chosen:
        if name not in also and find_target(name).name not in CHIPS:
            raise WrongCall(f"There is no estimate for {name}.", remedy=f"Use one of {', '.join(CHIPS)}.")
    return list(dict.fromkeys(chosen))


def _spelling(word: str) -> str:
    name = word.replace("sm_", "sm")
    try:
        target: Target = find_target(name)
    except KernelError as error:
        raise WrongCall(error.summary, remedy=error.remedy) from None
    return name if ":" in name else target.name

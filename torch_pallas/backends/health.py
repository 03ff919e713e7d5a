"""Problems with the installed packages. `doctor` lists all, and a first call warns of those for its target."""

import functools
import warnings

from torch_pallas._private import combinations, patches
from torch_pallas._private.combinations import Problem
from torch_pallas.errors import KernelWarning

_TESTED = 'pip install "jax==0.7.1" with torch_xla 2.9, and else "jax==0.12.2": those are tested'


def problems(thorough: bool = False) -> list[Problem]:
    """With `thorough`, import the modules that we patch to see whether we still can."""
    unpatched = [Problem(patch.complaint(), _TESTED) for patch in patches.missing(load=thorough)]
    return [*combinations.problems(combinations.installed()), *unpatched]


@functools.cache
def warn_once(family: str) -> None:
    for problem in problems():
        if problem.family in (None, family):
            warnings.warn(f"{problem.what}\n  Fix: {problem.fix}", KernelWarning, stacklevel=2)

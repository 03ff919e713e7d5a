"""Numbers that the user sets in the environment."""

import os

from torch_pallas.errors import KernelError


def positive(name: str, default: float) -> float:
    text = os.environ.get(name) or str(default)
    try:
        if 0 < (number := float(text)) < 1e9:
            return number
    except ValueError:
        pass
    raise KernelError(
        f"{name} is {text!r}, which is not a number between 0 and 1e9.",
        remedy=f"Unset it to get {default:g}.",
    )

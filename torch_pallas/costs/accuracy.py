"""How far estimates have been from the times that tokamax recorded on real chips.

The figures are those of the table in docs/estimates.md, for problems that no constant was fitted to.
"""

from torch_pallas.costs.chips import CHIPS

# For each chip: the number of times, their median error, and what they were times of.
ERRORS: dict[str, tuple[int, float, str]] = {
    "v5e": (18, 0.15, "grouped matmuls"),
    "v5p": (42, 0.11, "attention, gated linear units and grouped matmuls"),
    "v6e": (23, 0.11, "attention and losses"),
    "v7x": (76, 0.08, "attention, grouped matmuls, losses and norms"),
    "sm90": (87, 0.14, "attention, gated linear units, grouped matmuls, losses and norms"),
    "sm100": (13, 0.14, "grouped matmuls"),
}


def accuracy_of(target: str) -> str:
    chip = CHIPS[target]
    if target in ERRORS:
        count, error, kinds = ERRORS[target]
        return f"On a real {chip.model}, half of {count} estimates were within {error:.0%}. They were of {kinds}."
    like = next(name for name in ERRORS if CHIPS[name].fit is chip.fit)
    return f"No estimate has been held against a real {chip.model}. It borrows the fit of the {CHIPS[like].model}."

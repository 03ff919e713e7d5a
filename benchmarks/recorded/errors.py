"""The error of estimates, by chip and kind of kernel."""

import statistics
import sys
from collections import defaultdict

import jax

import torch_pallas as tp

from .tokamax_times import CHIPS, OPS, half_of, lowered_of, sample

KINDS = {
    "attention": "attention",
    "attention_vjp": "attention, backward",
    "ragged_dot": "grouped matmul",
    "loss": "cross-entropy loss",
    "loss_vjp": "cross-entropy loss, backward",
    "glu": "gated linear unit",
    "norm": "norm",
    "norm_vjp": "norm, backward",
}


def ratios_of(sources, only, count, half):
    """Return the estimate over the measured time for each point, or None where the kernel was refused."""
    ratios = {}
    for point in (point for point in sample(sources, only, count) if half_of(point.problem) == half):
        try:
            ratios[point] = lowered_of(sources, point).estimate().seconds / point.seconds
        except (tp.KernelError, NotImplementedError) as error:
            ratios[point] = None
            print(f"{point.row}: {error}", file=sys.stderr)
        print(point.row, point.seconds, ratios[point], file=sys.stderr, flush=True)
        if len(ratios) % 40 == 0:
            jax.clear_caches()
    return ratios


def error_of(ratios):
    """Half the time and twice the time are both an error of 100%."""
    return statistics.median(max(ratio, 1 / ratio) - 1 for ratio in ratios)


def _row(chip, kind, ratios):
    row, known = {"Chip": chip, "Kind": kind}, {point: ratio for point, ratio in ratios.items() if ratio}
    for form, name in (("kernel", "Kernel"), ("xla", "XLA")):
        own = [ratio for point, ratio in known.items() if point.form == form]
        row |= {
            f"{name}: times": len(own) or "",
            f"{name}: ratio": f"{statistics.median(own):.2f}" if own else "",
        }
    pairs = defaultdict(list)
    for point, ratio in known.items():
        pairs[point.chip, point.op, point.problem].append((point.seconds, ratio * point.seconds))
    verdicts = [(own[0][0] < own[1][0]) == (own[0][1] < own[1][1]) for own in pairs.values() if len(own) == 2]
    return row | {
        "Median error": f"{error_of(known.values()):.0%}" if known else "",
        "Within a quarter": f"{sum(0.8 <= ratio <= 1.25 for ratio in known.values()) / len(ratios):.0%}",
        "Faster one named": f"{sum(verdicts)} of {len(verdicts)}" if verdicts else "",
        "Refused": len(ratios) - len(known) or "",
    }


def table_of(ratios):
    rows = []
    for chip in CHIPS:
        own = {point: ratio for point, ratio in ratios.items() if point.chip == chip}
        by_op = {KINDS[op]: {point: own[point] for point in own if point.op == op} for op in OPS}
        kinds = {kind: found for kind, found in by_op.items() if found}
        rows += [_row(chip, kind, found) for kind, found in kinds.items()]
        rows += [_row(chip, "all", own)] if len(kinds) > 1 else []
    return [*rows, _row("all", "all", ratios)]

"""Our floor over that of hand-written Triton on an H100, counted from machine code. These are not times."""

import os
import statistics

os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # as for our payloads


def measure(other=False):
    from gpu_races import judging, rows  # which need Triton

    verdicts = [judging.judged(row) for row in (rows.other_rows if other else rows.rows)()]
    mean = statistics.geometric_mean(verdict.ratio for verdict in verdicts)
    return [
        *(verdict.cells for verdict in verdicts),
        {"Job": "**Geometric mean**", "Floor over the peer's": f"**{mean:.2f}**"},
    ]

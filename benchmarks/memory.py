"""Whether resident memory stays flat over many warm calls, and over many signatures."""

import gc
import json
import os
import sys
import warnings

import fresh
import torch
from calls import multiply
from timing import markdown

import torch_pallas as tp

RUNS = {"warm calls": 100_000, "distinct signatures": 2_000}


def resident_megabytes():
    gc.collect()
    with open("/proc/self/statm") as pages:
        return int(pages.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


def quarters(what):
    kernel, same, sizes = tp.kernel(multiply), torch.ones(8, 128), []
    for count in range(1, RUNS[what] + 1):
        x = same if what == "warm calls" else torch.ones(count)
        kernel(x, x)
        if count % (RUNS[what] // 4) == 0:
            sizes.append(resident_megabytes())
    return sizes


def measure():
    rows = []
    for what, count in RUNS.items():
        sizes = fresh.run(__file__, what, TORCH_PALLAS_CACHE_DIR="")
        rows.append(
            {
                "What": f"{count:,} {what}",
                "Resident MiB after each quarter": ", ".join(f"{size:.0f}" for size in sizes),
                "Last over first": f"{sizes[-1] / sizes[0]:.2f}",
            }
        )
    return rows


if __name__ == "__main__":
    warnings.simplefilter("ignore", tp.KernelWarning)
    print(json.dumps(quarters(sys.argv[2])) if fresh.FLAG in sys.argv else markdown(measure()))

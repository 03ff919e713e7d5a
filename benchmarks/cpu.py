"""Native kernels beside the best of eager torch and inductor: python benchmarks/cpu.py [--other] [NAME...]"""

import argparse
import ctypes
import functools
import platform
import sys
import time

import cpu_kernels
import cpu_other_kernels
import torch
from peak import peak_flops
from timing import best_times, duration, geometric_mean, markdown

MEAN, OTHER_MEAN, WORST = 0.55, 0.8, 1.3
SHARES = {"product": 0.75, "attention": 0.5}


def bound(function, tensors, trained):
    """Return a call that gives the result, and then the gradients of the `trained` arguments."""
    if not trained:
        return lambda: [function(*tensors)]
    tensors = [tensor.detach().requires_grad_(n in trained) for n, tensor in enumerate(tensors)]

    @functools.cache
    def cotangent(shape, dtype):
        return torch.randn(shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(dtype)

    def call():
        out = function(*tensors)
        return [
            out.detach(),
            *torch.autograd.grad(out, [tensors[n] for n in trained], cotangent(out.shape, out.dtype)),
        ]

    return call


def check(what, found, expected):
    for mine, theirs in zip(found, expected, strict=True):
        error = (mine.double() - theirs).abs().max() / theirs.abs().max()
        # An int8 result is rounded, so one step is within the error of its arithmetic.
        assert error <= (2e-2 if mine.itemsize < 4 else 1e-4), (
            f"{what} is off by {error:.2g} of its largest element"
        )


def run(race, trained, rounds=7):
    """Check our values against torch's in float32, and time all sides in turns."""
    torch.manual_seed(0)
    tensors, name = race.inputs(), race.name + " +backward" * bool(trained)
    sides = {"ours": race.ours, "eager": race.eager, **race.others}
    if race.inductor:
        sides["inductor"] = (cpu_kernels.compiled(race.eager) if race.inductor is True else race.inductor)()
    calls = {side: bound(function, tensors, trained) for side, function in sides.items()}
    start, found = time.perf_counter(), calls["ours"]()
    first = time.perf_counter() - start
    check(
        name,
        found,
        bound(race.eager, [t.float() if t.is_floating_point() else t for t in tensors], trained)(),
    )
    times = best_times(calls, rounds=rounds, seconds=0.025)
    ours, best = times.pop("ours"), min(times, key=times.get)
    row = {"Kernel": name, "Ours": duration(ours), "Best peer": best, "Theirs": duration(times[best])}
    row |= {"Ratio": round(ours / times[best], 2), "First call": duration(first)}
    if race.peak and not trained:
        row["Of the peak"] = (
            f"{race.flops / ours / peak_flops(tensors[0].dtype):.0%} (≥ {SHARES[race.peak]:.0%})"
        )
    return row


def keep_freed_memory():
    """Or each large result is mapped afresh, and the page faults cost more than most of these kernels."""
    if platform.libc_ver()[0] == "glibc":
        for option, value in {-1: 2**31 - 1, -4: 0, -8: 1}.items():  # trim threshold, most mmaps, most arenas
            ctypes.CDLL(None).mallopt(option, value)


def measure(names=(), other=False):
    keep_freed_memory()
    torch._dynamo.config.recompile_limit = 64
    races = (cpu_other_kernels if other else cpu_kernels).races()
    chosen = [race for race in races if not names or any(name in race.name for name in names)]
    if not chosen:
        sys.exit(f"No kernel has any of {names} in its name.")
    rows = [run(race, trained) for race in chosen for trained in dict.fromkeys([(), race.trained])]
    ratios = [row["Ratio"] for row in rows]
    mean = {
        "Kernel": f"Geometric mean (≤ {OTHER_MEAN if other else MEAN})",
        "Ratio": round(geometric_mean(ratios), 3),
    }
    return [*rows, mean, {"Kernel": f"Worst (≤ {WORST})", "Ratio": max(ratios)}]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--other", action="store_true", help="the kernels with ragged edges and other dtypes")
    print(markdown(measure(**vars(parser.parse_args()))))

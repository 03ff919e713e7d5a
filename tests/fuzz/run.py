"""Generate whole kernels, and hold the CPU, the simulations and the derived gradients against an oracle.

    make fuzz ARGS="--minutes 10"
    make fuzz ARGS="--count 2000 --first 0"
    make fuzz ARGS="--steps --only-optimized"
    make fuzz ARGS="--replay build/fuzz/seed_17_v5e.py"

The first kernel with each kind of disagreement is shrunk and written out. The status is 1 if there was any.
"""

import argparse
import collections
import gc
import importlib.metadata
import itertools
import multiprocessing
import os
import re
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

sys.path[0] = str(Path(__file__).parent.parent)
os.environ["TORCH_PALLAS_CACHE_DIR"] = ""
# Optimising machine code takes over half of a kernel's time. Set XLA_FLAGS to nothing to include that.
QUICK = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
if importlib.metadata.version("jaxlib").startswith("0.7."):  # XLA aborts on a flag that it does not know
    QUICK += " --xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
os.environ.setdefault("XLA_FLAGS", QUICK)
os.environ.setdefault("JAX_INCLUDE_FULL_TRACEBACKS_IN_LOCATIONS", "0")
os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")

from fuzz import hazards, kernels, steps  # noqa: E402
from fuzz.checks import Check, Outcome, checks_for, outcomes, shrunk  # noqa: E402

gc.freeze()
gc.set_threshold(50_000)  # tracing makes many objects, and little garbage

KERNELS_PER_PROCESS = 100  # JAX keeps every executable, and a process runs out of memory maps


def parse():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--minutes", type=float, help="how long to run; 1 unless --count is given")
    parser.add_argument("--count", type=int, help="how many kernels to run")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--shrink", type=int, default=150, help="tries for each kernel that is shrunk")
    parser.add_argument(
        "--one-simulation", action="store_true", help="a TPU or a GPU for each kernel, not both"
    )
    parser.add_argument("--only-optimized", action="store_true", help="only a TPU, with optimize=True")
    parser.add_argument("--steps", action="store_true", help="kernels with many steps that might be merged")
    parser.add_argument("--hazards", action="store_true", help="only the kernels of fuzz/hazards.py")
    parser.add_argument("--refusals", action="store_true", help="write out refusals too")
    parser.add_argument("--out", type=Path, default=Path("build/fuzz"), help="the folder for reproducers")
    parser.add_argument("--replay", type=Path, help="run a reproducer again")
    return parser.parse_args()


def examine(kernel, *choices):
    start = time.process_time()
    return outcomes(kernel.source, checks_for(kernel, *choices)), time.process_time() - start


class Worker:
    """A process for the kernels, so that an abort is a finding and not the end of the run."""

    def __init__(self):
        self._pool = None

    def __call__(self, function, *args):
        context = multiprocessing.get_context("spawn")
        self._pool = self._pool or ProcessPoolExecutor(1, context, max_tasks_per_child=KERNELS_PER_PROCESS)
        try:
            return self._pool.submit(function, *args).result()
        except BrokenProcessPool:
            self.close()
            return None

    def close(self):
        if self._pool is not None:
            self._pool.shutdown()
        self._pool = None


def replay(path):
    source = path.read_text()
    target, gradient, optimize = re.match(r"# (\w+)( gradient)?( optimize)?", source).groups()
    [outcome] = outcomes(source, [Check(target, bool(gradient), bool(optimize) or None)])
    print(f"{outcome.check}: {outcome.kind} {outcome.detail}")
    return int(outcome.kind != "agrees")


def write_out(kernel, outcome, folder):
    folder.mkdir(parents=True, exist_ok=True)
    path = (
        folder / f"seed_{kernel.seed}_{outcome.check.target}{'_optimize' * bool(outcome.check.optimize)}.py"
    )
    path.write_text(f"# {outcome.check} {outcome.kind}: {outcome.detail}\n{kernel.source}")
    print(f"  wrote {path}", flush=True)


def main():
    options = parse()
    if options.replay:
        return replay(options.replay.expanduser())
    # One kernel in three dwells on a hazard. The seed's other remainders choose the chips.
    is_hazard = lambda seed: options.hazards or seed // 12 % 3 == 2
    generate = lambda seed: (steps if options.steps else hazards if is_hazard(seed) else kernels).generate(
        seed
    )
    minutes = options.minutes or (float("inf") if options.count else 1)
    deadline, worker = time.monotonic() + 60 * minutes, Worker()
    kinds, seeds_of, costs = collections.Counter(), collections.defaultdict(list), []
    for seed in itertools.islice(itertools.count(options.first), options.count):
        if time.monotonic() > deadline:
            break
        died = Outcome(checks_for(generate(seed))[0], "fails", "the process died, here or on a later target")
        found, cost = worker(examine, generate(seed), options.one_simulation, options.only_optimized) or (
            [died],
            0,
        )
        costs.append(cost)
        kinds.update((outcome.check.gradient, outcome.kind) for outcome in found)
        for outcome in (outcome for outcome in found if outcome.kind != "agrees"):
            family = "" if outcome.kind == "no oracle" else re.match(r"cpu|v|", outcome.check.target)[0]
            cause = (*outcome.gist, family, outcome.detail.startswith("gradient"))
            seeds_of[cause].append((seed, outcome))
            if outcome.is_disagreement:
                print(f"seed {seed}, {outcome.check}: {outcome.kind}: {outcome.detail}", flush=True)
            if outcome.is_disagreement or (options.refusals and outcome.kind == "refused"):
                tries = options.shrink if len(seeds_of[cause]) == 1 and outcome is not died else 0
                whole = generate(seed), outcome
                write_out(*(tries and worker(shrunk, *whole, tries) or whole), options.out.expanduser())
    worker.close()
    for cases in seeds_of.values():
        seeds, outcome = sorted({seed for seed, _ in cases}), cases[0][1]
        print(f"{len(seeds)} kernels, such as {seeds[:6]}, {outcome.check}: {outcome.kind}: {outcome.detail}")
    for gradient, label in enumerate(("Values alone", "Values and gradients")):
        print(
            f"{label}: {', '.join(f'{n} {kind}' for (g, kind), n in sorted(kinds.items()) if g == gradient)}"
        )
    print(
        f"{len(costs)} kernels from seed {options.first}, at {sum(costs) / max(len(costs), 1):.2f} CPU-seconds each."
    )
    has_compared = any(kind == "agrees" for _, kind in kinds)
    return int(not has_compared or any(cases[0][1].is_disagreement for cases in seeds_of.values()))


if __name__ == "__main__":
    sys.exit(main())

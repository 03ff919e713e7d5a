"""Random legal schedules of random kernels, each held against Pallas's interpreter on the kernel as it was written.

    python tests/fuzz/schedules.py --count 2000

The kernels keep totals in many spellings, among them some that only look like a reduction. Every other one comes
from `loop_kernels.py`. A schedule runs in the interpreter and, unless it is a TPU's own, as a GPU's payload.
"""

import argparse
import collections
import random
import sys
import textwrap
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

sys.path.append(str(Path(__file__).parent.parent))

from fuzz import loop_kernels

from torch_pallas import schedule
from torch_pallas.backends import gpu
from torch_pallas.ir.emit import emit
from torch_pallas.ir.interpret import evaluate
from torch_pallas.ir.operands import inlined_body
from torch_pallas.ir.program import Program
from torch_pallas.layouts.tpu.optimize.batching import Batch
from torch_pallas.layouts.tpu.optimize.looping import LoopOver
from torch_pallas.layouts.tpu.tiling import Tiling
from torch_pallas.targets import find_target

# The grid is (batch, i, k), in some order. `x` and `y` are blocks of ROWS by WIDTH at (i, k), and `T` is a column.
VALUES = (
    *("x[...]", "x[...] * y[...]", "jnp.tanh(x[...] + 1)") * 2,
    "jnp.where(k * WIDTH + lax.broadcasted_iota(jnp.int32, (ROWS, WIDTH), 1) < 2 * WIDTH + 1, x[...], 0.25)",
    "x[...] + lax.broadcasted_iota(jnp.int32, (ROWS, WIDTH), 0) / 8",
    "x[...] * (1 + k % 3) + i",
    "x[...] - x[...].mean(1, keepdims=True)",
    "x[...] - y[...].max(0, keepdims=True)",
    "x[...][:, ::-1] * y[...]",
)
UPDATES = (
    *("T[...] += S", "T[...] -= S / 2", "T[...] = S + T[...]", "T[...] = jnp.maximum(M, T[...])") * 2,
    "T[...] = jnp.minimum(T[...], -M)",
    "T[...] += S\nT[...] += M",
    "T[:2] += S[:2]\nT[2:] += S[2:] * 2",
    "T[...] *= 1 + S / 64",
    "T[...] = jnp.where(S > 0, T[...] + S, T[...])",
    "T[...] = lax.fori_loop(0, 2, lambda n, t: t + S * n, T[...])",
    "lax.fori_loop(0, ROWS, lambda n, _: T.__setitem__(n, T[n] + x[n].sum()), None)",
    "T[...] += v @ jnp.ones((WIDTH, 1))",
    "T[...] += 1",
    "pl.when(k == 0)(lambda: T.set(S))\npl.when(k > 0)(lambda: T.set(T[...] + S))",
    "lax.cond(k == 0, lambda: T.set(M * 2), lambda: T.set(jnp.maximum(M * 2, T[...])))",
    "pl.when(k == 0)(lambda: T.set(M))\npl.when(k > 0)(lambda: T.set(T[...] + S))",
    "pl.when(k == 0)(lambda: T.set(S))\npl.when(k > 1)(lambda: T.set(T[...] + S))",
    "T[...] = jnp.where(k == 0, S, T[...] + S)",
    "T[...] = jnp.where(k > 0, T[...], y[:, :1]) + S",
    # These are no reductions.
    "T[...] = T[...] / 2 + S",
    "T[...] = S - T[...]",
    "T[...] = jnp.maximum(T[...] + S, 0)",
    "T[...] += S\nT[...] = jnp.maximum(T[...], M)",
    "T[...] = T[...][::-1] + S",
    "T[:2] = T[2:4] + S[:2]",
    "T[...] += S * jnp.tanh(T[...])",
    "T[...] = jnp.where(k == 2, 0, T[...]) + S",
    "T[...] = jnp.where(T[...] > 0, T[...] + S, T[...] - 1)",
)
SOFTMAX = """\
top = jnp.maximum(peak[...], M)
T[...] = {fade} * T[...] + ({weights} * y[...]).sum(1, keepdims=True)
peak[...] = {top}"""
SAFE = "jnp.where(top == -jnp.inf, 0, top)"
SOFTMAXES = (
    *[{"fade": "jnp.exp(peak[...] - top)", "weights": "jnp.exp(v - top)", "top": "top"}] * 3,
    {"fade": "jnp.exp2((peak[...] - top) * 3)", "weights": "jnp.exp2((v - top) * 3)", "top": "top"},
    {"fade": "jnp.exp(peak[...] - top)", "weights": "jnp.where(v > 0, jnp.exp(v - top), 0)", "top": "top"},
    {"fade": f"jnp.exp(peak[...] - {SAFE})", "weights": f"jnp.exp(v - {SAFE})", "top": "top"},
    # Nor are these.
    {"fade": f"jnp.exp(peak[...] - {SAFE})", "weights": f"jnp.exp(v - {SAFE})", "top": SAFE},
    {"fade": "jnp.exp(peak[...] - top)", "weights": "jnp.exp(2 * (v - top))", "top": "top"},
    {"fade": "jnp.exp(peak[...] - top)", "weights": "jnp.exp(v - peak[...])", "top": "top"},
    {"fade": "jnp.exp(peak[...] - top)[::-1]", "weights": "jnp.exp(v - top)", "top": "top"},
    {"fade": "jnp.exp(peak[...] - top).T.sum()", "weights": "jnp.exp(v - top)", "top": "top"},
    {"fade": "jnp.exp(peak[...] - top)", "weights": "jnp.exp(v - top)", "top": "jnp.maximum(top, S)"},
    {"fade": "1", "weights": "jnp.exp(v - top)", "top": "top"},
)
STARTS = (
    *["pl.when(FIRST)(lambda: start(0.5))"] * 3,
    "lax.cond(~(FIRST), lambda: None, lambda: start(-1.0))",
    "pl.when(FIRST)(lambda: start(y[:, :1]))",
    "T[...], peak[...] = jnp.where(FIRST, 1.0, T[...]), jnp.where(FIRST, -2.0, peak[...])",
)
FINISHES = (
    *["pl.when(LAST)(lambda: out.set(jnp.tanh(T[...] / 8) + peak[...]))"] * 3,
    "pl.when(LAST)(lambda: out.set(T[...] + y[:, :1]))",
    "out[...] = T[...] * 2",
)
SOURCE = """\
def function(*arrays):
    def body(x, y, {refs}):
        {ids} = map(pl.program_id, range(3))
        def start(value):
            T[...], peak[...] = jnp.broadcast_to(value, T.shape), jnp.broadcast_to(value, T.shape)
{lines}

    block = pl.BlockSpec((None, ROWS, WIDTH), lambda {ids}: (b, i, k))
    column = pl.BlockSpec((None, ROWS, 1), lambda {ids}: (b, {row}, 0))
    columns = jax.ShapeDtypeStruct(({batch}, ROWS * {rows}, 1), jnp.float32)
    return pl.pallas_call(
        body, [columns] + [arrays[0]] * {sides}, grid={grid}, in_specs=[block] * 2 + [column] * {donors},
        out_specs=[column] + [block] * {sides}, scratch_shapes=[pltpu.VMEM((ROWS, 1), jnp.float32)] * {scratch},
        input_output_aliases={aliases},
    )(*arrays)
"""


def kernel(rng):
    """Return the source of a kernel, and its arguments."""
    sizes = {"b": rng.choice([1, 2]), "i": rng.choice([1, 2, 4]), "k": rng.choice([2, 4, 5, 6, 8, 9])}
    is_softmax, over_both, has_side = rng.random() < 0.3, rng.random() < 0.2, rng.random() < 0.3
    in_scratch = is_softmax or rng.random() < 0.4
    order = rng.choice(["bik", "bik", "ibk"] if in_scratch or over_both else ["bik", "kbi", "bki", "ikb"])
    has_donor, order = not in_scratch and rng.random() < 0.25, "bik" if over_both else order
    update = SOFTMAX.format(**rng.choice(SOFTMAXES)) if is_softmax else rng.choice(UPDATES)
    if guard := rng.choice([None, None, None, "k <= i + 1", "k % 2 == 1", "x[0, 0] > 0"]):
        update = f"@pl.when({guard})\ndef _():\n{textwrap.indent(update, '    ')}"
    lines = [
        *([] if has_donor else [rng.choice(STARTS)]),
        f"v = {rng.choice(VALUES)}\nS, M = v.sum(1, keepdims=True), v.max(1, keepdims=True)",
        update,
        *([f"side[...] = v{' + T[...]' * (rng.random() < 0.15)}"] if has_side else []),
        *(
            [rng.choice(FINISHES)]
            if in_scratch
            else ["pl.when(LAST)(lambda: T.set(T[...] * 3))"][: rng.random() < 0.2]
        ),
    ]
    first, last = "(k == 0)", f"(k == {sizes['k'] - 1})"
    text = "\n".join(lines).replace("FIRST", first + " & (i == 0)" * over_both)
    text = text.replace("LAST", last + f" & (i == {sizes['i'] - 1})" * over_both)
    if not is_softmax:
        text = text.replace(" + peak[...]", "").replace(
            "T[...], peak[...] = jnp.where", "T[...], _ = jnp.where"
        )
    names = ["donor"] * has_donor + ["out" if in_scratch else "T"] + ["side"] * has_side + ["T"] * in_scratch
    rows = 1 if over_both else sizes["i"]
    source = SOURCE.format(
        refs=", ".join([*names, "peak"]),
        ids=", ".join(order),
        lines=textwrap.indent(text, " " * 8),
        grid=tuple(sizes[axis] for axis in order),
        **{"row": "0" if over_both else "i", "rows": rows, "batch": sizes["b"], "sides": int(has_side)},
        **{"donors": int(has_donor), "scratch": 1 + in_scratch, "aliases": {2: 0} if has_donor else {}},
    )
    if not is_softmax:
        source = source.replace("T[...], peak[...] = jnp.broadcast_to", "T[...], _ = jnp.broadcast_to")
    shapes = [(sizes["b"], 4 * sizes["i"], 6 * sizes["k"])] * 2 + [(sizes["b"], 4 * rows, 1)] * has_donor
    generator = np.random.default_rng(rng.randrange(2**32))
    return source, [generator.uniform(-1, 1, shape).astype(np.float32) for shape in shapes]


def operation(rng, call):
    axis, ref = rng.randrange(len(call.grid)), rng.randrange(len(call.operands))
    size, runs = call.grid[axis], rng.choice([2, 2, 3, 4])
    dim, piece = rng.randrange(max(len(call.operands[ref].ref_shape), 1)), rng.choice([1, 2, 3])
    of_kind = lambda *names: [
        n for n, eqn in enumerate(inlined_body(call).eqns) if eqn.primitive.name in names
    ]
    return rng.choice(
        [
            schedule.Reorder(tuple(rng.sample(range(len(call.grid)), len(call.grid)))),
            schedule.Split(axis, rng.choice([2, 3])),
            *[schedule.Merge(axis, min(runs, size)), Batch(axis, min(runs, size))] * 3 * (size > 1),
            *[LoopOver({axis: min(runs, size)}, Tiling(5, True), rng.choice([1, 2]))] * (size > 1),
            *[kind(ref, dim, piece) for kind in (schedule.Tile, schedule.TileReduction, schedule.TileFolds)]
            * 2,
            *[
                schedule.StartInBranches(),
                schedule.FinishInBranch(axis),
                schedule.AsColumns(),
                schedule.StoreRows(),
            ],
            *[schedule.LiftLoop(position) for position in of_kind("scan", "while")] * 6,
            *[schedule.Stage(position) for position in of_kind("tanh", "dot_general")],
            *[schedule.GuardInside(position) for position in of_kind("cond")],
            *[schedule.StartFromNothing(), schedule.GatherFromRefs()] * 3,
            *[schedule.Narrow(ref, dim)] * 4,
            *[schedule.Separate(rng.randrange(len(call.outputs))), schedule.Owners(rng.randrange(2))],
            *[schedule.PartialSums(axis, runs, (size - spare) // runs) for spare in (0, 1, 2)] * 4,
        ]
    )


def with_ids_first(call):
    """The interpreter knows `program_id` only outside branches and loops."""

    def body(*refs):
        ids = [pl.program_id(axis) for axis in range(len(call.grid))]
        evaluate(call.jaxpr, refs, {"program_id": lambda eqn: ids[eqn.params["axis"]]})

    return call.replace(body=body)


def interpreted(program, arrays):
    plain = program.map_calls(lambda call, args: emit(with_ids_first(call), args, interpret=True))
    compiled = jax.jit(plain.__call__).lower(*arrays).compile({"xla_disable_hlo_passes": "fusion"})
    return [np.asarray(result) for result in compiled(*arrays)]


def on_a_gpu(program, arrays):
    target = find_target("sm90")
    return gpu.simulate(gpu.repair(program, target), target)(*arrays)


def trials(seed, count=4):
    """Yield up to `count` schedules of one kernel, each with the fault that it shows or None."""
    rng = random.Random(seed)
    source, arrays = (loop_kernels.kernel if seed % 2 else kernel)(rng)
    scope = {"jax": jax, "jnp": jnp, "lax": lax, "pl": pl, "pltpu": pltpu, "ROWS": 4, "WIDTH": 6}
    exec(source, scope)
    program = Program.trace(scope["function"], [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays])
    expected, seen = interpreted(program, arrays), set()
    for _ in range(count):
        (call,), ops, length = program.calls, [], rng.choice([1, 1, 2, 3, 5])
        for _ in range(60):
            if len(ops) < length and schedule.is_legal(call, op := operation(rng, call)):
                call, ops = schedule.apply(call, op), [*ops, op]
        if ops and repr(ops) not in seen:
            seen.add(repr(ops))
            scheduled = program.rescheduled(lambda _, call=call: call)
            ways = {"interpreted": interpreted(scheduled, arrays)}
            if not any(isinstance(op, Batch | LoopOver) for op in ops):
                ways["for a GPU"] = on_a_gpu(scheduled, arrays)
            agrees = lambda found: all(
                np.allclose(a, b, 1e-4, 1e-4) for a, b in zip(found, expected, strict=True)
            )
            wrong = [way for way, found in ways.items() if not agrees(found)]
            yield ops, f"seed {seed}: {ops}, {wrong[0]}, changes the results of\n{source}" if wrong else None


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--count", type=int, default=200, help="how many schedules to try")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    options, used, faults, done = parser.parse_args(), collections.Counter(), 0, 0
    for seed in range(options.first, sys.maxsize):
        for ops, fault in trials(seed):
            used.update(type(op).__name__ for op in ops)
            done, faults = done + 1, faults + bool(fault)
            print(fault or "", end="", flush=True)
        jax.clear_caches()
        if done >= options.count:
            break
    print(f"{done} schedules of {seed + 1 - options.first} kernels, {faults} wrong. Operations: {dict(used)}")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())

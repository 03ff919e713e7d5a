"""The cost model, against published times and against counts that can be made by hand."""

import functools
import importlib.util
import re
import sys
from pathlib import Path
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from corpus.features import ANY
from corpus.shipped import SHIPPED
from costs.kernels import by_rows, estimate, like, matmul, meta, part
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from judges import needs_passes

import torch_pallas as tp
from torch_pallas.backends.tpu import layout_passes
from torch_pallas.costs import estimate_program
from torch_pallas.costs.accuracy import ERRORS
from torch_pallas.costs.chips import CHIPS
from torch_pallas.costs.operations import demand_of
from torch_pallas.costs.sampling import sample
from torch_pallas.targets import TARGETS

spec = importlib.util.spec_from_file_location(
    "published", Path(__file__).parents[2] / "benchmarks/published.py"
)
published = sys.modules["published"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(published)

SQUARE = meta(4096, 4096, dtype=torch.bfloat16)
LARGE = {"bm": 512, "bk": 1024, "bn": 1024}


@pytest.mark.parametrize("time", published.TIMES, ids=lambda time: f"{time.name}-{time.size}")
def test_published_times_are_met_within_a_tenth(time):
    assert time.estimate().seconds + published.DISPATCH == pytest.approx(time.seconds, rel=0.1)


def test_a_matmul_counts_its_products_and_the_blocks_that_really_move():
    cost = part(matmul, SQUARE, SQUARE, **LARGE)
    assert (cost.name, cost.steps, cost.bound, cost.matrix_flops) == ("body", 128, "matrix", 2 * 4096**3)
    # x crosses once for each of 4 columns of blocks, y once for each of 8 rows, and the result once.
    assert cost.hbm_bytes == (4 + 8 + 1) * SQUARE.nbytes
    # With one step along k, a block of x stays for its whole row.
    assert part(matmul, SQUARE, SQUARE, bm=256, bk=4096, bn=256).hbm_bytes == (1 + 16 + 1) * SQUARE.nbytes


def counting(x):
    def body(x, out):
        out[0] = lax.fori_loop(0, 100_000, lambda i, total: total + x[i % 8], 0)

    smem = pl.BlockSpec(memory_space=pltpu.SMEM)
    return pl.pallas_call(body, jax.ShapeDtypeStruct((1,), x.dtype), in_specs=[smem], out_specs=smem)(x)


def test_each_bound_is_named():
    x = meta(8192, 1024)
    assert part(by_rows, x, rows=8).bound == "steps"
    assert part(by_rows, x, rows=512).bound == "memory"
    assert part(by_rows, x, rows=512, f=lambda x: jnp.sin(x) * jnp.cos(x)).bound == "vector"
    assert part(counting, meta(8, dtype=torch.int32)).bound == "scalar"
    assert part(by_rows, x, rows=512).seconds == pytest.approx(2 * x.nbytes / (0.85 * 819e9), rel=0.1)


def test_precision_dtype_and_a_second_core_change_the_time():
    wide = SQUARE.float()
    plain, exact = (
        part(matmul, wide, wide, bm=512, bk=512, bn=512, precision=p) for p in ("default", "highest")
    )
    assert exact.busy["matrix"] == pytest.approx(6 * plain.busy["matrix"], rel=0.05)
    assert "precision" in " ".join(exact.advice)
    one = part(matmul, SQUARE, SQUARE, target="v5p", **LARGE)
    two = part(matmul, SQUARE, SQUARE, target="v5p", **LARGE, semantics=("parallel", "parallel", "arbitrary"))
    assert two.seconds == pytest.approx(one.seconds / 2, rel=0.05)
    assert "idle" in " ".join(one.advice)


@pytest.mark.parametrize("target", [name for name in TARGETS if name != "cpu"])
def test_every_chip_has_an_estimate_that_respects_its_peak(target):
    blocks = {"bm": 128, "bk": 64, "bn": 128} if TARGETS[target].family == "gpu" else LARGE
    x = SQUARE.float() if target == "v3" else SQUARE
    cost = estimate(matmul, x, x, target=target, **blocks)
    least = 2 * 4096**3 / CHIPS[target].matrix_flops
    assert cost.method == "roofline"
    assert least < cost.seconds < 4 * least
    assert cost.hbm_bytes >= 3 * SQUARE.nbytes


@needs_passes
@pytest.mark.parametrize(
    ("f", "x"),
    [
        (jax.nn.gelu, meta(64, 512)),
        (lambda x: x * x + 1, meta(20, 130)),
        (lambda x: x - x.max(1, keepdims=True), meta(64, 512)),
        (lambda x: jnp.tanh(x.astype(jnp.float32)).astype(x.dtype), meta(64, 256, dtype=torch.bfloat16)),
    ],
)
def test_registers_are_counted_as_mosaics_layout_passes_emit_them(f, x):
    lowered, chip = tp.lower(tp.kernel(by_rows), (x,), {"rows": len(x), "f": f}), CHIPS["v5e"]
    text = layout_passes.lay_out(lowered.payloads[0], lowered.target)
    demands = [demand_of(eqn, chip).cycles for eqn in lowered.module.program.calls[0].jaxpr.eqns]
    emitted = {
        "load": r"tpu\.load",
        "store": r"tpu\.store",
        "transcendental": r"math\.tanh",
        "cross_lane": r"tpu\.all_reduce",
        "alu": r"arith\.(mul|add|sub|maximum)f|pack_subelements",
    }
    for unit, pattern in emitted.items():
        counted = sum(demand.get(unit, 0) for demand in demands) / chip.cycles[unit]
        assert counted == pytest.approx(
            len(re.findall(pattern, text)), rel=0.35 if unit == "alu" else 1e-9
        ), unit


def test_the_cpu_has_no_estimate():
    with pytest.raises(tp.UnsupportedError, match="no estimate for cpu"):
        estimate(by_rows, meta(8, 128), target="cpu")


def triangle(x, how):
    """Each of the steps on or under the diagonal makes one product."""
    count = len(x) // 128

    def body(x, out):
        def product(*_):
            out[...] = x[...] @ x[...]

        i = pl.program_id(0)
        if how == "branch":
            pl.when(pl.program_id(1) <= i)(product)
        elif how == "loop":
            lax.fori_loop(0, i + 1, product, None)
        else:
            lax.fori_loop(0, count, lambda j, _: pl.when(j <= i)(product), None)

    block, grid = pl.BlockSpec((128, 128), lambda i, *_: (i, 0)), (count,) * (1 + (how == "branch"))
    return pl.pallas_call(body, like(x), grid=grid, in_specs=[block], out_specs=block)(x)


@pytest.mark.parametrize("how", ["branch", "loop", "branch in a loop"])
@pytest.mark.parametrize(("count", "tolerance"), [(6, 0), (300, 0.02)])
def test_conditions_on_indices_are_followed(how, count, tolerance):
    cost = part(triangle, meta(128 * count, 128), how=how)
    assert cost.matrix_flops == pytest.approx(count * (count + 1) * 128**3, rel=tolerance)
    assert not cost.assumptions


def test_a_sample_stands_for_a_grid_of_any_size():
    steps = sample((10**6, 10**5, 37))
    i, j, k = steps.indices
    assert len(steps.weights) <= 2**14
    assert steps.total(1) == pytest.approx(37e11, rel=1e-12)
    assert steps.total(k == 36) == pytest.approx(1e11, rel=1e-12)
    assert steps.total(j % 4 == 0) == pytest.approx(37e11 / 4, rel=0.05)
    huge = meta(2**17, 2**17, dtype=torch.bfloat16)
    assert part(matmul, huge, huge).matrix_flops == pytest.approx(2 * 2**51, rel=1e-9)


def steered(x, counts, table=None):
    def body(counts, x, out):
        @pl.when(counts[pl.program_id(0)] > 0)
        def _():
            def product(j, _):
                out[pl.ds(j * 128, 128)] = x[pl.ds(j * 128, 128)] @ x[:128]

            lax.fori_loop(0, counts[pl.program_id(0)], product, None)

    block = pl.BlockSpec((512, 128), lambda i, counts: (i, 0))
    grid = pltpu.PrefetchScalarGridSpec(
        1, (3,), [pl.BlockSpec((512, 128), lambda i, counts: (counts[i], 0))], block
    )
    return pl.pallas_call(body, like(x), grid_spec=grid)(counts if table is None else np.int32(table), x)


def test_what_data_decides_is_assumed_and_said_and_a_constant_table_is_read():
    args = meta(1536, 128), meta(3, dtype=torch.int32)
    unknown, known = estimate(steered, *args), estimate(steered, *args, table=(0, 2, 2))
    assert unknown.kernels[0].matrix_flops == 3 * 4 * 2 * 128**3
    for said in ("the blocks of `x`", "`counts` has no values", "full and even", "are all 4"):
        assert said in " ".join(unknown.assumptions)
    assert "Assumed" in str(unknown)
    assert (known.kernels[0].matrix_flops, known.assumptions) == (4 * 2 * 128**3, ())
    assert unknown.hbm_bytes - known.hbm_bytes == 512 * 128 * 4


def copying(x, pipelined):
    def body(x, out):
        def double(x, out):
            out[...] = 2 * x[...]

        def turn(i, buffer):
            pltpu.sync_copy(x.at[pl.ds(i * 64, 64)], buffer)
            double(buffer, buffer)
            pltpu.sync_copy(buffer, out.at[pl.ds(i * 64, 64)])

        block, room = pl.BlockSpec((64, 1024), lambda i: (i, 0)), pltpu.VMEM((64, 1024), x.dtype)
        if pipelined:
            pltpu.emit_pipeline(double, grid=(len(x) // 64,), in_specs=[block], out_specs=[block])(x, out)
        else:
            pl.run_scoped(
                lambda buffer: lax.fori_loop(0, len(x) // 64, lambda i, _: turn(i, buffer), None), room
            )

    return pl.pallas_call(body, like(x), in_specs=[ANY], out_specs=ANY)(x)


def test_a_bodys_own_copies_count_and_those_that_it_waits_for_at_once_cost_more():
    x = meta(8192, 1024)
    serial, pipelined = (part(copying, x, pipelined=choice) for choice in (False, True))
    assert serial.hbm_bytes == 2 * x.nbytes
    assert pipelined.hbm_bytes == pytest.approx(2 * x.nbytes, rel=0.05)
    assert serial.seconds > 2 * pipelined.seconds
    assert "waiting for copies" in " ".join(serial.advice)


def test_xlas_work_fuses_and_loops_multiply():
    x = meta(4096, 1024)

    def around(x):
        step = lambda carry, _: (by_rows(carry, 512), None)
        return jnp.exp(lax.scan(step, jnp.tanh(2 * x + 1), length=5)[0]).sum(1)

    cost = estimate(around, x)
    kernel, rest = cost.kernels
    assert (kernel.runs, kernel.hbm_bytes) == (5, 10 * x.nbytes)
    assert (rest.name, rest.runs, rest.hbm_bytes) == ("XLA's arithmetic", 2, 3 * x.nbytes + 4 * 4096)
    assert cost.seconds == kernel.seconds + rest.seconds
    assert 2 * x.nbytes <= cost.temp_bytes <= 3 * x.nbytes


def test_an_argument_that_a_kernel_overwrites_is_copied_first_unless_it_is_mutated():
    def doubled(x):
        def body(x, out):
            out[...] = 2 * x[...]

        return pl.pallas_call(body, like(x), input_output_aliases={0: 0})(x)

    x = meta(512, 1024)
    kept = estimate(doubled, x)
    given_up = tp.lower(tp.kernel(doubled, mutates="x"), (x,)).estimate()
    assert (kept.hbm_bytes, given_up.hbm_bytes) == (4 * x.nbytes, 2 * x.nbytes)
    assert (kept.peak_bytes, given_up.peak_bytes) == (2 * x.nbytes, x.nbytes)
    assert "mutates=" in str(kept)


def test_a_column_is_moved_with_its_padding():
    cost = part(by_rows, meta(2**16, 1), rows=2048)
    assert cost.hbm_bytes == 2 * 2**16 * 128 * 4
    assert "99% of what is copied for `x` is padding" in " ".join(cost.advice)


def test_following_the_advice_gives_what_it_promised():
    x = meta(2**15, 1024)
    slow = part(by_rows, x)
    [advice] = slow.advice
    assert advice.startswith("Each step moves 64 KiB and costs 5")
    rows = int(advice.split("blocks of (")[1].split(",")[0])
    share = {"a": 0.2, "half": 0.5}.get(word := advice.split("about ")[1].split()[0]) or int(word[:-1]) / 100
    assert part(by_rows, x, rows=rows).seconds / slow.seconds == pytest.approx(share, abs=0.02)
    assert share < 0.25


def test_the_backward_has_two_products():
    cost = estimate(matmul, SQUARE, SQUARE, bm=512, bk=512, bn=512, backward=True)
    assert sum(part.matrix_flops for part in cost.kernels) == 4 * 4096**3


@pytest.mark.parametrize(
    "case", [case for case in SHIPPED if "tpu" in case.families], ids=lambda case: case.name
)
def test_the_kernels_that_ship_with_jax_have_estimates(case):
    cost = estimate(case.fn, *case.inputs())
    assert 1e-6 < cost.seconds < 1e-3
    assert sum(part.matrix_flops for part in cost.kernels if part.is_kernel) > 0


def test_a_profile_shows_itself_and_ends_with_what_to_change():
    cost = estimate(matmul, SQUARE, SQUARE)
    text = str(cost)
    assert (
        text.startswith("matmul on v5e: about 11.") and "roofline" in text and "of the TPU v5e's peak" in text
    )
    assert "Each step moves 65 KiB" in text.split("What to change:")[1]
    bars = ElementTree.fromstring(cost.svg).findall("{*}rect")[2:]
    widths = dict(
        zip(("matrix", "vector", "memory", "scalar", "steps"), (float(bar.get("width")) for bar in bars))
    )
    assert max(widths, key=widths.get) == "steps"
    assert "<svg" in cost._repr_html_()


def test_explain_prices_each_line_that_was_repaired():
    sort = functools.partial(jnp.sort, axis=1)
    for statics, x in (({"rows": 20}, meta(8200, 1024)), ({"rows": 64, "f": sort}, meta(4096, 256))):
        lowered = tp.lower(tp.kernel(by_rows, optimize=False), (x,), statics)
        costs = lowered.explanation.costs
        assert set(costs) == {rewrite.location for rewrite in lowered.rewrites}
        written = estimate_program(lowered.program, lowered.target).seconds
        assert sum(costs.values()) == pytest.approx(lowered.estimate().seconds - written)
        assert "estimate: adds about" in str(lowered)


def test_a_rowwise_dot_costs_what_a_product_and_a_sum_do():
    x = meta(128, 1024, 128)
    dot, plain = (
        estimate(f, x, x)
        for f in (lambda a, b: jnp.einsum("hsd,hsd->hs", a, b), lambda a, b: (a * b).sum(-1))
    )
    assert dot.seconds == pytest.approx(plain.seconds, rel=0.05)


@pytest.mark.parametrize(("target", "axis", "passes"), [("sm90", 1, 2), ("sm90", 0, 4), ("v6e", 1, 4)])
def test_xla_computes_a_cheap_value_again_and_a_gpu_keeps_a_row(target, axis, passes):
    def norm(x):
        x = x.astype(jnp.float32)
        x -= x.mean(axis, keepdims=True)
        return (x * lax.rsqrt((x * x).mean(axis, keepdims=True))).astype(jnp.bfloat16)

    x = meta(8192, 1024, dtype=torch.bfloat16)
    assert estimate(norm, x, target=target).hbm_bytes == pytest.approx(passes * x.nbytes, rel=0.01)


@pytest.mark.parametrize(("target", "passes"), [("v6e", 3), ("sm90", 4)])
def test_plain_attention_passes_over_its_scores_as_xla_does(target, passes):
    q = meta(8192, 64)
    cost = estimate(lambda q, k, v: jax.nn.softmax(q @ k.T) @ v, q, q, q, target=target)
    assert cost.hbm_bytes == pytest.approx(passes * 8192**2 * 4, rel=0.03)


def test_advice_names_the_users_arguments_and_line():
    def scaled(activations):
        return by_rows(activations, 8)

    [advice] = estimate(scaled, meta(2**15, 1024)).advice
    assert advice.startswith("body (kernels.py:") and "for `activations`" in advice


def test_advice_does_not_ask_for_what_the_kernel_has_or_cannot_have():
    marked = ("parallel", "parallel", "arbitrary")
    one_block = meta(512, 8192, dtype=torch.bfloat16), meta(8192, 1024, dtype=torch.bfloat16)
    for semantics in ({"semantics": marked}, {}):
        assert "idle" not in " ".join(estimate(matmul, *one_block, target="v5p", **LARGE, **semantics).advice)
    # Twice as many rows would drop the last block.
    assert "blocks of" not in " ".join(estimate(by_rows, meta(8 * 4097, 1024), rows=8).advice)
    assert "mutates" not in str(estimate(lambda x: by_rows(x.T, 512), meta(1024, 4096)))


def test_a_printed_estimate_gives_the_error_that_the_manual_does():
    page = (Path(__file__).parents[2] / "docs/estimates.md").read_text()
    rows = [
        [cell.strip() for cell in line.split("|")[1:-1]]
        for line in page.splitlines()
        if line.startswith("| ")
    ]
    for chip, (count, error, _) in ERRORS.items():
        total = [row for row in rows if row[0] == chip and len(row) == 10][-1]
        assert (int(total[2] or 0) + int(total[4] or 0), total[6]) == (count, f"{error:.0%}")
    x = meta(1024, 128)
    assert f"were within {ERRORS['v6e'][1]:.0%}" in str(estimate(by_rows, x, target="v6e"))
    assert "No estimate has been held against a real TPU v4" in str(estimate(by_rows, x, target="v4"))

"""A GPU kernel's estimate comes from its Triton payload, and stays above the floor of its machine code."""

import importlib.util

import jax.numpy as jnp
import pytest
import torch
from costs.kernels import by_rows, estimate, like, matmul, meta, part
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import torch_pallas as tp
from torch_pallas.backends.gpu import pricing  # noqa: F401
from torch_pallas.backends.host.launches import kernels_in
from torch_pallas.costs import gpu
from torch_pallas.costs.chips import CHIPS
from torch_pallas.costs.tables import Tables

needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton's compiler")
BF16, PRODUCT = torch.bfloat16, 2 * 64**3


def repeated(x, counts):
    def body(counts, x, out):
        turn = lambda _, y: jnp.dot(y.astype(x.dtype), x[...], preferred_element_type=jnp.float32)
        count = jnp.clip(counts[pl.program_id(0)], 0, 100)
        out[...] = lax.fori_loop(0, count, turn, x[...].astype(jnp.float32)).astype(x.dtype)

    block = pl.BlockSpec((64, 64), lambda i, _: (i, 0))
    grid = pltpu.PrefetchScalarGridSpec(1, counts.shape, [block], block)
    return pl.pallas_call(body, like(x), grid_spec=grid)(counts, x)


def test_a_table_decides_the_turns_and_a_few_busy_programs_among_many_are_found():
    counts = torch.zeros(4096, dtype=torch.int32)
    counts[[5, 1000, 4001]] = 80
    x = meta(4096 * 64, 64, dtype=BF16)
    known, unknown = (part(repeated, x, own, target="sm80") for own in (counts, counts.to("meta")))
    assert (known.matrix_flops, known.assumptions) == (240 * PRODUCT, ())
    assert unknown.matrix_flops == 4096 * 100 * PRODUCT and "full and even" in unknown.assumptions[0]


def test_group_sizes_with_no_values_share_the_rows_evenly():
    def grouped(x, sizes):
        return repeated(x[:512], jnp.diff(jnp.cumsum(sizes), prepend=0) // 64)

    cost = estimate(grouped, meta(2048, 64, dtype=BF16), meta(8, dtype=torch.int32), target="sm80")
    assert sum(part.matrix_flops for part in cost.kernels) == 8 * 4 * PRODUCT
    assert cost.assumptions == (
        "`sizes` has no values, so the work is taken to be full and even: 2048 rows in 8 groups.",
    )


def test_work_that_a_rewrite_adds_is_priced():
    x = meta(4096, 1024)
    copy, sort = (part(by_rows, x, f=f, target="sm80") for f in (lambda x: x, lambda x: jnp.sort(x, 1)))
    assert (copy.bound, copy.hbm_bytes) == ("memory", 2 * x.nbytes)
    # A bitonic network of 1024 makes 55 rounds, of at least one instruction for each element.
    assert sort.busy["vector"] > 55 * x.numel() / 128 / CHIPS["sm80"].cores / CHIPS["sm80"].hertz


@needs_triton
def test_the_machine_code_gives_the_floors_that_can_be_worked_out_by_hand():
    counts, chip = torch.arange(264, dtype=torch.int32) % 7, CHIPS["sm90"]
    lowered = tp.lower(tp.kernel(repeated), (meta(264 * 64, 64, dtype=BF16), counts), target="sm90")
    [kernel] = kernels_in(lowered.module.program)
    floors = gpu.launch_of(kernel, lowered.target, Tables([counts.numpy()]), True).machine_code.floors
    assert floors["matrix"] == pytest.approx(
        int(counts.sum()) * PRODUCT / 4096 / chip.cores / chip.hertz, rel=0.02
    )
    assert lowered.estimate().seconds > max(floors.values())


@needs_triton
@pytest.mark.slow
def test_spills_that_only_the_machine_code_shows_raise_the_estimate_and_are_named():
    def many_rows(x):
        def body(x, out):
            rows = [x[n] for n in range(len(x))]
            total = sum((row * row).sum() for row in rows)
            for n, row in enumerate(rows):
                out[n] = row * total

        block = pl.BlockSpec((24, 8192), lambda i: (i, 0))
        return pl.pallas_call(body, like(x), grid=(len(x) // 24,), in_specs=[block], out_specs=block)(x)

    lowered = tp.lower(tp.kernel(many_rows), (meta(24 * 1024, 8192),), target="sm90")
    [kernel] = kernels_in(lowered.module.program)
    code = gpu.launch_of(kernel, lowered.target, Tables(), True).machine_code
    assert code.stack and lowered.estimate().seconds > max(code.floors.values())
    assert "spills" in " ".join(lowered.estimate().advice)


def test_the_tuner_goes_by_the_estimate_that_lower_gives():
    x, kernel = meta(2048, 2048, dtype=BF16), tp.kernel(matmul)
    tuning = tp.tune(kernel, (x, x), {"bk": 64}, space={"bm": (16, 128)}, target="sm90", progress=False)
    assert (
        tuning.seconds
        == tp.lower(kernel, (x, x), {"bk": 64, **tuning.best}, target="sm90").estimate().seconds
    )

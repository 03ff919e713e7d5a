"""With no option set, a repaired or derived kernel takes its fastest form, and any other stays the user's."""

from pathlib import Path

import jax.numpy as jnp
import pytest
import torch
from corpus.case import like
from corpus.processes import TESTS, run_python
from corpus.small import apply
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.scipy.special import erf
from layouts.support import meta, repairs

import torch_pallas as tp
from torch_pallas.targets import tpu_of_kind


def in_blocks(block, function=lambda x: 2 * x):
    spec = pl.BlockSpec(block, lambda i: (i, *[0] * (len(block) - 1)))
    body = lambda x, out: out.set(function(x[...]))
    return lambda x: pl.pallas_call(
        body, like(x), grid=(len(x) // block[0],), in_specs=[spec], out_specs=spec
    )(x)


def seconds(function, x, backward=False):
    kernels = (tp.kernel(function, optimize=option) for option in (False, None, True))
    return [tp.lower(kernel, (x,), backward=backward).estimate().seconds for kernel in kernels]


def test_a_repair_takes_its_fastest_form():
    plain, default, optimized = seconds(in_blocks((128,)), meta(2**20))
    assert default == optimized < plain / 20


def test_a_kernel_that_compiles_as_written_stays_and_its_backward_does_not():
    function, x = in_blocks((8, 128), jnp.sin), meta(2**14, 128)
    plain, default, optimized = seconds(function, x)
    assert plain == default > 5 * optimized
    plain, default, optimized = seconds(function, x, backward=True)
    assert default == optimized < plain / 5


def test_the_cheaper_erf_needs_the_option():
    function, x = lambda x: apply(lambda x: erf(erf(erf(x))), x), meta(512, 512)
    found = [
        any("one exponential" in what for what in repairs(tp.lower(tp.kernel(function, optimize=o), (x,))))
        for o in (None, True)
    ]
    assert not found[0]
    assert found[1] or not repairs(tp.lower(tp.kernel(function), (x,)))  # newer JAX lowers erf itself


def test_a_fast_sort_keeps_the_order_of_zeros():
    x = torch.tensor([0.0, -0.0, 1e-30, -1e-30, torch.inf, -2, torch.nan])[torch.randint(7, (64, 128))]
    kernel = tp.kernel(lambda x: apply(lambda x: jnp.sort(x, 1), x))
    assert any("without their positions" in what for what in repairs(tp.lower(kernel, (x,))))
    with tp.simulate("v5e"):
        found, expected = (y.nan_to_num(7.0, torch.inf) for y in (kernel(x), x.sort(stable=True).values))
    assert torch.equal(found.view(torch.int32), expected.view(torch.int32))


def test_the_choice_is_kept_on_disk_for_lowering(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_PALLAS_CACHE_DIR", str(tmp_path))
    first = tp.lower(tp.kernel(in_blocks((20, 128))), (meta(20_000, 128),))
    (stored,) = tmp_path.iterdir()
    written = stored.stat().st_ino
    second = tp.lower(tp.kernel(in_blocks((20, 128))), (meta(20_000, 128),))
    assert (second.payloads[0].text, repairs(second), stored.stat().st_ino) == (
        first.payloads[0].text,
        repairs(first),
        written,
    )


def test_a_judge_that_gives_no_answer_changes_nothing_and_is_not_remembered(xla):
    accepted, *silent = (
        line.split() for line in run_python(Path(TESTS, "bridge", "silent_judges.py")).splitlines()
    )
    assert len(silent) == 4 and int(accepted[0]) >= 3
    assert all(each[:2] == accepted[:2] and int(each[2]) < int(accepted[2]) for each in silent)


def test_libtpus_flag_raises_the_vmem_limit(monkeypatch):
    lower = lambda: tp.lower(tp.kernel(in_blocks((1024, 2560))), (meta(8192, 2560),), target="v6e")
    assert lower().rewrites
    monkeypatch.setenv("LIBTPU_INIT_ARGS", "--xla_tpu_scoped_vmem_limit_kib=98304")
    assert not lower().rewrites


def test_a_table_leaves_room_for_the_runtime_in_smem():
    def pages(table, x):
        chosen, own = (
            pl.BlockSpec((8, 128), f) for f in (lambda i, table: (table[i, 0], 0), lambda i, _: (i, 0))
        )
        spec = pltpu.PrefetchScalarGridSpec(1, (len(table),), [chosen], own)
        return pl.pallas_call(lambda _, x, out: out.set(x[...]), like(x, 2048, 128), grid_spec=spec)(table, x)

    lowered = tp.lower(
        tp.kernel(pages, optimize=False), (meta(256, 1024, dtype=torch.int32), meta(4096, 128))
    )
    assert "256x1024xi32, #tpu.memory_space<smem>" not in lowered.payloads[0].text


@pytest.mark.parametrize("kind", ["TPU7", "TPU8i", "TPU8t"])
def test_the_newest_chips_are_lowered_for(kind):
    lowered = tp.lower(tp.kernel(in_blocks((20, 128))), (meta(2000, 128),), target=tpu_of_kind(kind))
    assert lowered.payloads and lowered.estimate().seconds > 0

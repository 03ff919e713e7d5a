"""Each layout repair compiles with libtpu, and computes what `interpret=True` does."""

import itertools
import re

import jax
import jax.numpy as jnp
import pytest
import torch
from jax import lax
from jax.experimental import pallas as pl
from judges import judged, libtpu_report
from layouts.kernels import KERNELS
from layouts.random_kernels import FAMILIES, draw
from layouts.support import CHIPS, assert_simulates, interpreted, meta, repairs, to_torch

import torch_pallas as tp


def check(fn, arrays, chips, tolerance, optimize=None):
    """Compile for each of `chips` and simulate the first, whose lowering is returned."""
    kernel, tensors = tp.kernel(fn, optimize=optimize), list(map(to_torch, arrays))
    lowerings = [tp.lower(kernel, tensors, target=chip) for chip in chips]
    for lowered in lowerings:
        judged(lowered)
    assert_simulates(kernel, tensors, interpreted(fn, arrays), chips[0], tolerance)
    return lowerings[0]


@pytest.mark.parametrize("name", KERNELS)
def test_kernel(name):
    case = KERNELS[name]
    check(case.fn, case.inputs(), ["v5e"], 1e-5)
    lowered = check(case.fn, case.inputs(), ["v5e"], 1e-5, optimize=False)
    assert case.repair in " ".join(repairs(lowered))
    files = ("kernels.py", "features.py")  # the second has the masked loads and stores
    assert all(rewrite.file.endswith(files) and rewrite.why for rewrite in lowered.rewrites)


@pytest.mark.slow
@pytest.mark.parametrize("name", KERNELS)
def test_kernel_on_other_chips(name):
    check(KERNELS[name].fn, KERNELS[name].inputs(), ["v4", *set(CHIPS) - {"v3", "v4", "v5e"}], 1e-5)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(n, marks=pytest.mark.slow) for n in range(4, 40))]
)
def test_random_kernel(family, seed):
    _, fn, arrays = draw(family, seed)
    first = seed + list(FAMILIES).index(family)
    check(fn, arrays, list(itertools.islice(itertools.cycle(CHIPS), first, first + 3, 2)), 0)


def test_an_input_that_only_a_branch_never_taken_reads_keeps_its_block():
    def body(x, out):
        out[...] = lax.cond(
            pl.program_id(0) < 2, lambda: jnp.ones((8, 128)), lambda: jnp.tile(x[...], (4, 1))
        )

    def fn(x):
        blocks = pl.BlockSpec((None, 2, 128), lambda i: (i, 1, 0))
        rows, shape = pl.BlockSpec((8, 128), lambda i: (i, 0)), jax.ShapeDtypeStruct((16, 128), x.dtype)
        return pl.pallas_call(body, shape, grid=(2,), in_specs=[blocks], out_specs=rows)(x)

    check(fn, [jnp.zeros((2, 6, 128))], ["v5e"], 0)


@tp.kernel
def doubled(x, block):
    def body(x, out):
        out[...] = x[...] * 2

    spec = pl.BlockSpec((block,), lambda i: (i,))
    return pl.pallas_call(body, x, grid=(pl.cdiv(len(x), block),), in_specs=[spec], out_specs=spec)(x)


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize(
    ("length", "block", "dtype"),
    [
        (192, 128, torch.float32),
        (1536, 128, torch.int32),
        (1536, 384, torch.float32),
        (2**20, 256, torch.float32),
    ],
)
def test_an_aligned_vector_is_not_copied(length, block, dtype, chip):
    def compiled(block):
        report = libtpu_report(tp.lower(doubled, (meta(length, dtype=dtype), block), target=chip))
        return set(re.findall(r"= \S+ ([a-z-]+)\(", report.text)), report.temp_bytes

    # A v7x prefetches small operands into VMEM whatever their blocks, so the measure is a legal block.
    (operations, temporary), (usual, _) = compiled(block), compiled(1024 if length > 1024 else length)
    assert "custom-call" in operations and operations <= usual | {"bitcast"}
    assert not operations & {"copy", "fusion", "reshape", "pad", "slice"}
    assert temporary == 0

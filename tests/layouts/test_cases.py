"""Every TPU case compiles for every chip and matches in simulation, and is changed only if it must be."""

import jax
import pytest
from corpus.kernels import CASES, ON_EVERY_CHIP
from corpus.shipped import SHIPPED
from judges import judged
from layouts.support import CHIPS, assert_simulates

import torch_pallas as tp
from torch_pallas.backends import tpu
from torch_pallas.layouts.tpu.accesses import guards
from torch_pallas.layouts.tpu.pipeline import stale_memory

TPU_CASES = [case for case in CASES if "tpu" in case.families]
FOR_TPU = [case for case in SHIPPED if "tpu" in case.families]
FOR_TRITON = [case for case in SHIPPED if "tpu" not in case.families]
SOUND = "add_two_arrays rms_norm matmul_with_accumulator online_softmax_attention scalar_prefetch_lookup manual_dma"


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


@each(TPU_CASES)
def test_compiles_for_every_chip(case):
    kernel, inputs = tp.kernel(case.fn), case.inputs()
    for chip in CHIPS:
        if chip != "v3" or case.name in ON_EVERY_CHIP:
            lowered = tp.lower(kernel, inputs, target=chip)
            assert [payload.kind for payload in lowered.payloads] == ["mosaic"]
            report = judged(lowered)
            assert report is None or report.on_chip_bytes > 0


@each(TPU_CASES)
@pytest.mark.parametrize(
    "chip", ["v5e", *(pytest.param(chip, marks=pytest.mark.slow) for chip in CHIPS if chip != "v5e")]
)
def test_matches_in_simulation(case, chip):
    inputs = case.inputs()
    before = [tensor.clone() for tensor in inputs]
    assert_simulates(tp.kernel(case.fn), inputs, case.reference(*inputs), chip, case.tol)
    assert all(now.equal(then) for now, then in zip(inputs, before))


# These get nothing but the guards that keep an index in range, and unwritten memory out of the results.
INDEXED_BY_DATA = {"scalar_prefetch_lookup", "ragged_paged_attention", "ragged_paged_attention_bf16"}
INDEXED_BY_DATA |= {"paged_attention", "megablox_gmm"}


def assert_untouched(case, chip, backward=False):
    lowered = tp.lower(tp.kernel(case.fn), case.inputs(), target=chip, backward=backward)
    if case.name in INDEXED_BY_DATA:
        # An output that starts as zeros is aliased to them, and then fetched.
        reasons = {rewrite.why for rewrite in lowered.rewrites if "aliased output" not in rewrite.what}
        assert reasons <= {guards._WHY, stale_memory._WHY}
        return
    assert lowered.rewrites == []
    with tpu.tracing(lowered.target):
        shapes = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in lowered.program.in_avals]
        function = lowered.program.__call__ if backward else lambda *arrays: case.fn(*arrays)
        stock = jax.jit(function).trace(*shapes).lower(lowering_platforms=("tpu",))
    texts = [payload.text for payload in tpu.lowering.payloads_in(stock.compiler_ir())]
    assert texts and [payload.text for payload in lowered.payloads] == texts


@each([case for case in TPU_CASES if case.name in SOUND.split()] + FOR_TPU)
def test_a_sound_kernel_keeps_stock_payload(case):
    assert_untouched(case, "v5e")


@pytest.mark.slow
@each(FOR_TPU)
def test_shipped_kernels_are_untouched_on_every_chip(case):
    for chip in set(CHIPS) - {"v3"}:
        assert_untouched(case, chip)
        if case.grad:
            assert_untouched(case, chip, backward=True)


@pytest.mark.slow
@each(FOR_TPU + FOR_TRITON)
def test_shipped_kernels_compile_and_match(case):
    kernel, inputs = tp.kernel(case.fn), case.inputs()
    judged(tp.lower(kernel, inputs, target="v5e"))
    assert_simulates(kernel, inputs, case.reference(*inputs), "v5e", case.tol)

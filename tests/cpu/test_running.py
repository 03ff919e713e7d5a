"""Native kernels on threads, on other processors, from the disk cache, and beside the executor."""

import os
import platform
import subprocess
import sys
import threading

import jax
import jax.numpy as jnp
import pytest
import torch
from corpus.case import like
from corpus.kernels import CASES
from cpu.support import guard_pages, native_kernels, repaired
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import torch_pallas as tp
from torch_pallas.backends.cpu import jit
from torch_pallas.backends.cpu.processor import Processor
from torch_pallas.backends.cpu.repairs import with_native_kernels
from torch_pallas.backends.host.launches import kernels_in
from torch_pallas.bridge.offline.lowered import gradient_masks, plan_on
from torch_pallas.targets import CPU


def column_sums(x, starts=True):
    def body(x, out):
        if starts:
            pl.when(pl.program_id(0) == 0)(lambda: out.set(jnp.zeros_like(out)))
        out[...] += jnp.tanh(x[...]).sum(0)

    specs = {
        "in_specs": [pl.BlockSpec((8, 300), lambda i: (i, 0))],
        "out_specs": pl.BlockSpec((300,), lambda i: (0,)),
    }
    return pl.pallas_call(body, like(x, 300), grid=(len(x) // 8,), **specs)(x)


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def test_results_are_the_same_on_any_number_of_threads(threads):
    kernel, x, found = tp.kernel(column_sums), torch.randn(4000, 300), []
    for count in (1, 2, 5, 2):
        threads(count)
        found.append(kernel(x))
    assert all(torch.equal(total, found[0]) for total in found)
    torch.testing.assert_close(found[0], x.tanh().sum(0), rtol=0, atol=1e-3)
    assert (native_kernels(kernel, x)[0].most_threads > 1) == (os.cpu_count() > 1)


def test_a_large_total_that_is_never_started_is_nan():
    assert tp.kernel(lambda x: column_sums(x, starts=False))(torch.randn(4000, 300)).isnan().all()


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_no_thread_is_started_beside_torchs(threads):
    kernel, x = tp.kernel(column_sums), torch.randn(4000, 300)
    threads(3)
    kernel(x[:8]), x.exp()
    before = set(os.listdir("/proc/self/task"))
    kernel(x)
    assert set(os.listdir("/proc/self/task")) <= before


def test_several_python_threads_may_call_one_kernel():
    kernel, inputs, found = tp.kernel(column_sums), torch.randn(4, 4000, 300), {}
    callers = [
        threading.Thread(target=lambda n=n: found.update({n: [kernel(inputs[n]) for _ in range(20)]}))
        for n in range(4)
    ]
    [caller.start() for caller in callers], [caller.join() for caller in callers]
    assert all(torch.equal(total, kernel(inputs[n])) for n in range(4) for total in found[n])


@pytest.mark.parametrize("columns", [2048, 2047])
def test_a_result_beyond_the_caches_is_whole_when_the_call_returns(columns):
    @tp.kernel
    def double(x):
        spec, grid = pl.BlockSpec((128, 256), lambda i, j: (i, j)), (len(x) // 128, 8)
        return pl.pallas_call(
            lambda x, out: out.set(x[...] * 2), like(x), grid=grid, in_specs=[spec], out_specs=spec
        )(x)

    x = torch.randn(2304, columns)
    assert torch.equal(double(x), x * 2)
    assert ("nontemporal" in native_kernels(double, x)[0].text) == (columns == 2048)


@pytest.mark.parametrize("index", [-(2**31), -9, 8, 2**31 - 1])
def test_no_index_reaches_outside_an_array(index):
    @tp.kernel
    def wild(x, at):
        def body(x, at, out):
            n = at[0]
            out[...] = (
                x[n][None] + x[pl.ds(n, 8), pl.ds(n, 16)] + x[jnp.arange(8) * n] + x[:, jnp.arange(16) + n]
            )
            out[pl.ds(n, 2, 3)] = x[:2]
            out[jnp.arange(3) - n, n] = x[0, :3]
            pltpu.sync_copy(x.at[pl.ds(n, 4)], out.at[pl.ds(n * 2, 4)])

        return pl.pallas_call(body, like(x))(x, at)

    args = torch.ones(8, 16), torch.tensor([index], dtype=torch.int32)
    with guard_pages():
        assert native_kernels(wild, *args) and set(wild(*args).unique().tolist()) == {1, 4}


def test_a_load_keeps_its_value_when_the_ref_is_overwritten():
    @tp.kernel
    def shuffle(x):
        def body(x, out):
            out[...] = x[...]
            old, doubled = out[...], out[...] * 2
            out[1:] = out[:-1] + 1
            pl.when(x[0, 0] == x[0, 0])(lambda: out.set(out[...].T @ old + out[...]))
            out[...] = out[...][::-1] - doubled

        return pl.pallas_call(body, like(x))(x)

    x = torch.randint(9, (40, 40)).float()
    moved = torch.cat([x[:1], x[:-1] + 1])
    assert torch.equal(shuffle(x), (moved.T @ x + moved).flip(0) - 2 * x)


def test_a_call_that_prints_goes_to_the_executor_and_its_neighbour_stays_native(capfd):
    @tp.kernel
    def twice(x):
        def talking(x, out):
            pl.debug_print("seen {}", x[0])
            out[...] = x[...] + 1

        return pl.pallas_call(talking, like(x))(
            pl.pallas_call(lambda x, out: out.set(x[...] * 2), like(x))(x)
        )

    x = torch.arange(1, 5)
    assert twice(x).tolist() == [3, 5, 7, 9] and "seen 2" in capfd.readouterr().out
    lowered = tp.lower(twice, (x,), target="cpu")
    assert [payload.kind for payload in lowered.payloads] == ["llvm"]
    assert "ran talking in the executor" in str(lowered) and "it prints" in str(lowered)


def test_kernels_in_loops_and_branches_are_native():
    @tp.kernel
    def looped(x, count):
        step = lambda x: pl.pallas_call(lambda x, out: out.set(x[...] * 2), like(x))(x) + 1
        x = jax.lax.fori_loop(0, count, lambda _, x: step(x), x)
        return jax.lax.scan(
            lambda x, odd: (jax.lax.cond(odd, step, jnp.negative, x),) * 2, x, jnp.arange(3) % 2 > 0
        )[1]

    x, count = torch.zeros(3), torch.tensor(2, dtype=torch.int32)
    assert native_kernels(looped, x, count) and looped(x, count)[:, 0].tolist() == [-3, -5, 5]


def test_every_call_of_the_corpus_is_native_forward_and_backward():
    left = []
    for case in CASES:
        plan, tensors = plan_on(tp.kernel(case.fn), case.inputs(), None, CPU, "a test")
        plans = [plan, plan.derived("backward", *gradient_masks(plan, tensors))] if case.grad else [plan]
        left += [case.name for each in plans if each.repaired.calls]
    assert not left


OTHERS = {
    "fmla": Processor("aarch64-unknown-linux-gnu", "neoverse-n1", "", lanes=4, registers=32),
    "___kmpc_fork_call": Processor("arm64-apple-macosx14.0.0", "apple-m1", "", lanes=4, registers=32),
    "%ymm": Processor("x86_64-apple-macosx12.0.0", "x86-64-v3", "", lanes=8, registers=16),
    "%zmm": Processor("x86_64-unknown-linux-gnu", "skylake-avx512", "", lanes=16, registers=32),
}


@pytest.mark.parametrize("mark", OTHERS)
def test_the_corpus_compiles_for_other_processors(mark):
    found = []
    for case in CASES[list(OTHERS).index(mark) :: len(OTHERS)]:
        plan, _ = plan_on(tp.kernel(case.fn), case.inputs(), None, CPU, "a test")
        with plan.running():
            kernels = kernels_in(with_native_kernels(plan.runnable, OTHERS[mark]))
        assert kernels, case.name
        found += [jit.assembly(kernel.text, kernel.processor) for kernel in kernels]
    # Of the compiler's support library, which a process may lack, nothing is called.
    assert mark in "".join(found) and not [text for text in found if "__trunc" in text or "__extend" in text]


def test_a_machine_with_no_native_code_gets_the_executor_and_the_reason():
    program = repaired(tp.kernel(column_sums), torch.ones(8, 300)).unrepaired
    (rewrite,) = with_native_kernels(program, None).rewrites
    assert rewrite.what == "ran column_sums in the executor" and "AVX2" in rewrite.why


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 processor")
def test_operations_and_functions_with_avx2():
    folder, environment = os.path.dirname(__file__), {**os.environ, "ATEN_CPU_CAPABILITY": "avx2"}
    asking = "from torch_pallas.backends.cpu.processor import host; assert host().lanes == 8"
    subprocess.run([sys.executable, "-c", asking], env=environment, check=True)
    files = [f"{folder}/test_{name}.py" for name in ("operations", "functions", "large")]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", *files], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-4000:]


def lookup(table, rows):
    spec = lambda at: pl.BlockSpec((None, 4), at)
    layout = pltpu.PrefetchScalarGridSpec(
        1, rows.shape, [spec(lambda i, r: (r[i], 0))], spec(lambda i, r: (i, 0))
    )
    return pl.pallas_call(lambda _, row, out: out.set(row[...]), like(table, len(rows), 4), grid_spec=layout)(
        rows, table
    )


def test_a_kernel_from_the_disk_cache_runs_and_still_names_a_block_out_of_range(caplog):
    table, rows = torch.randn(5, 4), torch.tensor([4, 0, -1], dtype=torch.int32)
    tp.kernel(lookup)(table, rows)
    tp.clear_caches()
    with caplog.at_level("DEBUG", "torch_pallas"):
        kernel = tp.kernel(lookup)
        assert torch.equal(kernel(table, rows), table[rows])
    assert "loaded lookup for cpu from the disk cache" in caplog.text
    with pytest.raises(tp.KernelError, match=r"(?s)index map of `row`.*at grid step \(0,\)"):
        kernel(table, rows + 1)


def test_tensors_that_are_not_plain_memory_are_read_by_their_values():
    kernel, x = tp.kernel(column_sums), torch.randn(300, 17)
    for tensor in (x.T[1:], torch._neg_view(x.T[:16].contiguous()), torch._efficientzerotensor((16, 300))):
        torch.testing.assert_close(kernel(tensor), tensor.clone().tanh().sum(0))


def test_four_bit_weights_are_native():
    @tp.kernel
    def dequantize(packed):
        weights = jax.lax.bitcast_convert_type(packed, jnp.int4).reshape(-1)
        return pl.pallas_call(
            lambda w, out: out.set(w[...].astype(jnp.float32)), like(weights, dtype="float32")
        )(weights)

    packed = torch.tensor([0x21, 0x8F], dtype=torch.uint8)
    assert native_kernels(dequantize, packed) and dequantize(packed).tolist() == [1, 2, -1, -8]

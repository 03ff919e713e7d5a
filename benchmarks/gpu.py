"""Launch cost and kernel time on a GPU, beside hand-written Triton and eager torch.

    python benchmarks/gpu.py

Launch cost is the host's time for one call on small tensors. Kernel time is the card's, on large ones.
"""

import importlib.util
import sys

import jax
import jax.numpy as jnp
import torch
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from timing import best_times, duration, markdown

import torch_pallas as tp

WIDTH, TILE, DEPTH = 1024, 128, 64


def by_rows(function, *arrays):
    def body(*refs):
        refs[-1][...] = function(*(ref[...] for ref in refs[:-1]))

    row = pl.BlockSpec((None, WIDTH), lambda i: (i, 0))
    options = {"grid": (len(arrays[0]),), "in_specs": [row] * len(arrays), "out_specs": row}
    return pl.pallas_call(body, out_shape=jax.ShapeDtypeStruct(arrays[0].shape, arrays[0].dtype), **options)(
        *arrays
    )


@tp.kernel
def add(x, y):
    return by_rows(jnp.add, x, y)


@tp.kernel
def softmax(x):
    return by_rows(jax.nn.softmax, x)


@tp.kernel
def matmul(a, b):
    """As one writes it for a TPU, with an accumulator in scratch."""

    def body(a, b, out, total):
        @pl.when(pl.program_id(2) == 0)
        def _():
            total[...] = jnp.zeros(total.shape, total.dtype)

        total[...] += jnp.dot(a[...], b[...], preferred_element_type=jnp.float32)

        @pl.when(pl.program_id(2) == pl.num_programs(2) - 1)
        def _():
            out[...] = total[...].astype(out.dtype)

    return pl.pallas_call(
        body,
        grid=(len(a) // TILE, len(a) // TILE, len(a) // DEPTH),
        in_specs=[
            pl.BlockSpec((TILE, DEPTH), lambda i, j, k: (i, k)),
            pl.BlockSpec((DEPTH, TILE), lambda i, j, k: (k, j)),
        ],
        out_specs=pl.BlockSpec((TILE, TILE), lambda i, j, k: (i, j)),
        scratch_shapes=[pltpu.VMEM((TILE, TILE), jnp.float32)],
        out_shape=jax.ShapeDtypeStruct(a.shape, a.dtype),
    )(a, b)


if importlib.util.find_spec("triton"):
    import triton
    import triton.language as tl

    @triton.jit
    def add_kernel(x, y, out, WIDTH: tl.constexpr):
        at = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
        tl.store(out + at, tl.load(x + at) + tl.load(y + at))

    @triton.jit
    def softmax_kernel(x, out, WIDTH: tl.constexpr):
        at = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
        row = tl.load(x + at)
        weights = tl.exp(row - tl.max(row, 0))
        tl.store(out + at, weights / tl.sum(weights, 0))

    @triton.jit
    def matmul_kernel(a, b, out, SIZE: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr):
        rows = tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None]
        columns = tl.program_id(0) * TILE + tl.arange(0, TILE)[None, :]
        total = tl.zeros((TILE, TILE), tl.float32)
        for start in range(0, SIZE, DEPTH):
            along = start + tl.arange(0, DEPTH)
            total = tl.dot(
                tl.load(a + rows * SIZE + along[None, :]), tl.load(b + along[:, None] * SIZE + columns), total
            )
        tl.store(out + rows * SIZE + columns, total.to(out.dtype.element_ty))


def triton_add(x, y):
    out = torch.empty_like(x)
    add_kernel[(len(x),)](x, y, out, WIDTH)
    return out


def triton_softmax(x):
    out = torch.empty_like(x)
    softmax_kernel[(len(x),)](x, out, WIDTH)
    return out


def triton_matmul(a, b):
    out = torch.empty_like(a)
    matmul_kernel[(len(a) // TILE,) * 2](a, b, out, len(a), TILE, DEPTH, num_warps=8, num_stages=3)
    return out


# Ours, Triton's and torch's; how many inputs and their dtype; their shapes for launch cost and kernel time.
CASES = {
    "add": (add, triton_add, torch.add, 2, torch.float32, (8, WIDTH), (65536, WIDTH)),
    "softmax": (
        softmax,
        triton_softmax,
        lambda x: x.softmax(-1),
        1,
        torch.float32,
        (8, WIDTH),
        (65536, WIDTH),
    ),
    "matmul": (matmul, triton_matmul, torch.matmul, 2, torch.bfloat16, (TILE, TILE), (4096, 4096)),
}
NAMES = ("torch_pallas", "Triton", "torch")


def row(case, figure, times):
    ratio = f"{times['torch_pallas'] / times['Triton']:.2f}"
    return {
        "kernel": case,
        "figure": figure,
        **{name: duration(times[name]) for name in NAMES},
        "to Triton": ratio,
    }


def main():
    if not torch.cuda.is_available() or not importlib.util.find_spec("triton"):
        print(
            "This benchmark needs a GPU and the triton package, and this machine lacks one. Nothing was measured."
        )
        return
    rows = []
    for case, (*functions, count, dtype, small, large) in CASES.items():
        for figure, shape in (("launch cost", small), ("kernel time", large)):
            inputs = [torch.randn(shape, dtype=dtype, device="cuda") for _ in range(count)]
            calls = {name: lambda f=f, inputs=inputs: f(*inputs) for name, f in zip(NAMES, functions)}
            expected = calls["torch"]().float()
            for name in NAMES[:2]:
                if not (calls[name]().float() - expected).abs().max() <= 2e-2 * expected.abs().max():
                    sys.exit(f"{name} gives a wrong {case}.")
            if shape is small:
                times = best_times(calls)
            else:
                times = {
                    name: triton.testing.do_bench(call, return_mode="median") / 1e3
                    for name, call in calls.items()
                }
            torch.cuda.synchronize()
            rows.append(row(case, figure, times))
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, triton {triton.__version__}\n")
    print(markdown(rows))


if __name__ == "__main__":
    main()

"""Where the blocks that won on a real chip come in our ranking, among those of half and twice their sides.

The winners are from tokamax's records, from the tuned table of vllm-project/tpu-inference's quantized matmul, and from
that of JAX's ragged paged attention (all Apache 2.0). None of them records the losers, or how far behind they were.
"""

import dataclasses
import functools
import hashlib
import importlib
import itertools
import json
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import torch

import torch_pallas as tp

from .tokamax_times import half_of, lowered_of, points_of

SIDES = {
    "attention": ("block_q", "block_kv", "block_kv_compute"),
    "ragged_dot": ("tile_m", "tile_k", "tile_n"),
}
SEQUENCES = 64


def drawn(items, count, salt):
    return sorted(items, key=lambda item: hashlib.sha1(f"{salt}{item}".encode()).digest())[:count]


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def around(winner, limits):
    sides = [
        [side, *(other for other in (side // 2, 2 * side) if other % 128 == 0 and other <= limit)]
        for side, limit in zip(winner, limits)
    ]
    return list(itertools.product(*sides))


def of_tokamax(sources, op, count, salt):
    points = [p for chip in ("v5p", "v6e", "v7x") for p in points_of(sources, chip, op, "kernel").values()]
    points = [point for point in points if half_of(point.problem) == 1]
    for point in drawn(points, count, salt):
        config = json.loads(point.config)

        def lower(blocks, point=point, config=config):
            changed = dataclasses.replace(point, config=json.dumps(config | dict(zip(SIDES[op], blocks))))
            return lowered_of(sources, changed, optimize=False)

        winner = tuple(config[name] for name in SIDES[op])
        yield point.chip, winner, around(winner, [2**14] * 3), lower


def of_quantized_matmul(sources, count, salt):
    sys.modules["tpu_inference.logger"] = mock.MagicMock()
    package = "tpu_inference.kernels.quantized_matmul"
    module, table = (importlib.import_module(f"{package}.{name}") for name in ("kernel", "tuned_block_sizes"))
    keys = [key for key in table.TUNED_BLOCK_SIZES_RAW if key[0] == 6 and key[4:] == ("int8", "int8")]
    for key in drawn(keys, count, salt):
        rows, columns, depth = key[1:4]

        def lower(blocks, rows=rows, columns=columns, depth=depth):
            tuned = table.TunedValue(*blocks)
            call = functools.partial(module.quantized_matmul_kernel, x_q_dtype=jnp.int8, tuned_value=tuned)
            args = (
                meta(rows, depth),
                meta(columns, depth, dtype=torch.int8),
                meta(columns, dtype=torch.float32),
            )
            with mock.patch.object(module, "get_device_vmem_limit", lambda: 96 * 2**20):
                return tp.lower(tp.kernel(lambda x, w, s: call(x, w, s), optimize=False), args, target="v6e")

        winner = table.TUNED_BLOCK_SIZES_RAW[key][:3]
        yield "v6e", winner, around(winner, key[1:4]), lower


def of_ragged_attention(sources, count, salt):
    """The table does not say what batch it was tuned on. This one decodes 64 sequences of the greatest length."""
    package = "jax.experimental.pallas.ops.tpu.ragged_paged_attention"
    module, table = (importlib.import_module(f"{package}.{name}") for name in ("kernel", "tuned_block_sizes"))
    chips = {"TPU v5": "v5e", "TPU v6": "v6e"}
    keys = [(kind, key) for kind in chips for key in table.TUNED_BLOCK_SIZES[kind] if key[7] >= 4 * key[5]]
    for kind, key in drawn(keys, count, salt):
        heads, kv_heads, depth, page, tokens, length = key[2:]
        integers = lambda values: torch.tensor(list(values), dtype=torch.int32)
        args = (
            meta(tokens, heads, depth),
            meta(SEQUENCES * length // page, page, 2 * kv_heads, depth),
            integers([length] * SEQUENCES),
            meta(SEQUENCES, length // page, dtype=torch.int32),
            integers(range(SEQUENCES + 1)),
            integers([SEQUENCES]),
        )

        def lower(blocks, args=args, chip=chips[kind]):
            sizes = {"num_kv_pages_per_block": blocks[0], "num_queries_per_block": blocks[1]}
            call = lambda *arrays: module.ragged_paged_attention(
                *arrays, **sizes, vmem_limit_bytes=64 * 2**20
            )
            return tp.lower(tp.kernel(call, optimize=False), args, target=chip)

        pages, queries = table.TUNED_BLOCK_SIZES[kind][key]
        counts = [n for n in (pages, pages // 2, pages // 4, 2 * pages) if 1 <= n <= length // page]
        yield chips[kind], (pages, queries), list(itertools.product(counts, (32, 64, 128, 256))), lower


def seconds_of(lower, blocks):
    """None for blocks that the kernel refuses, or that could not have run as they are."""
    try:
        lowered = lower(blocks)
    except (tp.KernelError, ValueError):
        return None
    is_too_large = any(each.schedules or "blocks need" in each.why for each in lowered.rewrites)
    return None if is_too_large else lowered.estimate().seconds


def table_of(sources, count, salt, only):
    families = {
        "tokamax's attention": functools.partial(of_tokamax, sources, "attention"),
        "tokamax's grouped matmul": functools.partial(of_tokamax, sources, "ragged_dot"),
        "tpu-inference's quantized matmul": functools.partial(of_quantized_matmul, sources),
        "JAX's ragged paged attention": functools.partial(of_ragged_attention, sources),
    }
    rows = []
    for name, problems in families.items():
        places, gaps = [], []
        for chip, winner, candidates, lower in problems(count, salt) if only in name else ():
            times = {blocks: time for blocks in candidates if (time := seconds_of(lower, blocks))}
            own = times[winner] = times.get(winner) or lower(winner).estimate().seconds
            places.append((1 + sum(time < own for time in times.values()), len(times)))
            gaps.append(own / min(times.values()) - 1)
            print(
                name,
                chip,
                winner,
                places[-1],
                sorted(times.items(), key=lambda pair: pair[1])[:6],
                own,
                file=sys.stderr,
                flush=True,
            )
            jax.clear_caches()
        if places:
            rows.append(
                {
                    "Kernel": name,
                    "The winner's place": ", ".join(f"{place} of {among}" for place, among in places),
                    "In the first three": f"{sum(place <= 3 for place, _ in places)} of {len(places)}",
                    "Its estimate over our best": ", ".join(f"{1 + gap:.2f}" for gap in gaps),
                }
            )
    return rows

"""FlexAttention beside JAX's splash attention and torch's own, and real-sized layers of stock models.

python benchmarks/models.py tpu        estimates for a v6e
python benchmarks/models.py cpu        times, beside torch's compiled FlexAttention, which needs a C++ compiler
python benchmarks/models.py layers     a training step of each at 32k tokens. It needs torch_xla and transformers
"""

import fresh  # noqa: F401 (sets the offline environment before torch is imported)

# isort: split
import argparse
import functools

import jax
import torch
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from timing import best_times, markdown
from torch.nn.attention import flex_attention as torchs

import torch_pallas as tp
from torch_pallas.compat import flex_attention, register_with_transformers

GIB = 2**30


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def show(columns, rows):
    print(markdown([dict(zip(columns, row)) for row in rows]))


def band(length, window=None):
    """The mask that `create_block_mask` gives, without its array of queries by keys."""
    window, at = window or length, torch.arange(length // 128)
    gap = 128 * (at[:, None] - at)
    is_full, is_seen = (gap >= 128) & (gap + 127 < window), (gap >= 0) & (gap - 127 < window)
    lists = [
        table.int()[None, None]
        for chosen in (is_seen & ~is_full, is_full)
        for table in (chosen.sum(1), (~chosen).int().argsort(stable=True))
    ]
    mask_mod = lambda b, h, q, kv: q >= kv if window == length else (q >= kv) & (q - kv < window)
    return torchs.BlockMask.from_kv_blocks(*lists, mask_mod=mask_mod, compute_q_blocks=False)


@tp.kernel
def splash_attention(q, k, v, block):
    names = ("q", "kv", "kv_compute", "q_dkv", "kv_dkv", "kv_dkv_compute")
    sizes = splash.BlockSizes(**{f"block_{name}": block for name in names}, use_fused_bwd_kernel=True)
    mask = splash.MultiHeadMask([splash.CausalMask((q.shape[2],) * 2)] * q.shape[1])
    return jax.vmap(splash.make_splash_mha(mask, block_sizes=sizes, head_shards=1, q_seq_shards=1))(q, k, v)


def on_tpu():
    def milliseconds(kernel, length, *rest, backward):
        args = meta(1, 32, length, 128), *[meta(1, 8, length, 128)] * 2, *rest
        return 1e3 * tp.lower(kernel, args, target="v6e", backward=backward).estimate().seconds

    rows = []
    for backward in (False, True):
        for length in (4096, 32768):
            ours = milliseconds(flex_attention, length, None, band(length), None, True, backward=backward)
            theirs = min(
                milliseconds(splash_attention, length, block, backward=backward)
                for block in (512, 1024, 2048)
            )
            rows.append(
                [f"causal{', with backward' * backward}", length, f"{ours:.2f}", f"{ours / theirs:.2f}"]
            )
        for length in (8192, 32768):
            ours = milliseconds(
                flex_attention, length, None, band(length, 1024), None, True, backward=backward
            )
            rows.append([f"window of 1024{', with backward' * backward}", length, f"{ours:.2f}", ""])
    show(["32 heads of 128", "Tokens", "ms", "Over splash's best blocks"], rows)


def on_cpu():
    rows, theirs = [], torch.compile(torchs.flex_attention, dynamic=False)
    for dtype in (torch.float32, torch.bfloat16):
        for length, window in ((2048, None), (4096, 512), (16384, 512)):
            args = *torch.randn(3, 1, 8, length, 64, dtype=dtype), None, band(length, window)
            sides = {
                "ours": functools.partial(flex_attention, *args),
                "torch": functools.partial(theirs, *args),
            }
            torch.testing.assert_close(*(side() for side in sides.values()), atol=2e-2, rtol=2e-2)
            times = best_times(sides)
            rows.append(
                [
                    dtype,
                    length,
                    window or "causal",
                    f"{times['ours'] * 1e3:.1f}",
                    f"{times['ours'] / times['torch']:.2f}",
                ]
            )
    show(["8 heads of 64", "Tokens", "Window", "ms", "Over torch's"], rows)


def sizes(hidden, heads, kv_heads, head_dim, **others):
    return {
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        **others,
    }


SLIDING = ["sliding_attention"]
LAYERS = {
    "Gemma 2 9B": ("gemma2", sizes(3584, 16, 8, 256, intermediate_size=14336, layer_types=SLIDING)),
    "Gemma 3 27B": (
        "gemma3_text",
        sizes(5376, 32, 16, 128, intermediate_size=21504, sliding_window=1024, layer_types=SLIDING),
    ),
    "gpt-oss 20B": ("gpt_oss", sizes(2880, 64, 8, 64, num_local_experts=32, layer_types=SLIDING)),
    "Qwen3 30B-A3B": ("qwen3_moe", sizes(2048, 32, 4, 128, num_experts=128, moe_intermediate_size=768)),
    "Qwen3-Next 80B-A3B": (
        "qwen3_next",
        sizes(2048, 16, 2, 256, num_experts=512, layer_types=["linear_attention"]),
    ),
}


def training_step(model, optimizer, ids):
    loss = model(ids, attention_mask=ids > 0, use_cache=False).last_hidden_state.float().square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def layers(chosen):
    import transformers

    name, rows = register_with_transformers(), []
    for title, (kind, options) in LAYERS.items():
        if chosen and kind not in chosen:
            continue
        config = transformers.AutoConfig.for_model(
            kind, num_hidden_layers=1, vocab_size=1024, pad_token_id=0, **options
        )
        with torch.device("meta"):
            model = transformers.AutoModel.from_config(
                config, dtype=torch.bfloat16, attn_implementation=name, experts_implementation=name
            )
        optimizer = torch.optim.AdamW(model.parameters())
        step = tp.lower_step(training_step, model, optimizer, meta(1, 32768, dtype=torch.long), target="v6e")
        estimate = step.estimate()
        rows.append(
            [
                title,
                len(step.payloads),
                step.judge().judge,
                f"{estimate.peak_bytes / GIB:.1f}",
            ]
        )
    show(["One layer, 32k tokens, AdamW", "Kernels", "Accepted by", "Peak GiB, of 32"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=["tpu", "cpu", "layers"])
    parser.add_argument("kinds", nargs="*", help="for `layers`, such as gemma2")
    options = parser.parse_args()
    {"tpu": on_tpu, "cpu": on_cpu, "layers": lambda: layers(options.kinds)}[options.part]()

import pytest
import torch
from compat.support import attention, cases, check, check_compiled

import torch_pallas as tp
from torch_pallas.compat import SplashAttentionConfig, splash_attention


def plain(q, k, v, config, decoder_segment_ids=None, causal=True, attn_logits_soft_cap=None):
    window, ids = SplashAttentionConfig.from_json(config).slide_window_size, decoder_segment_ids
    behind = torch.arange(q.shape[2])[:, None] - torch.arange(q.shape[2])
    visible = ((behind >= 0) | (not causal)) & (behind.abs() <= (torch.inf if window is None else window))
    visible = visible if ids is None else visible & (ids[:, None, :, None] == ids[:, None, None])
    return attention(q, k, v, visible, soft_cap=attn_logits_soft_cap)


def call(length, batch=1, heads=(2, 1), head_dim=128, dtype=torch.float32, ids=False, config=(), **options):
    q, k, v = (torch.randn(batch, each, length, head_dim, dtype=dtype) for each in (*heads, heads[1]))
    if ids:
        options["decoder_segment_ids"] = torch.randint(3, (batch, length)).sort().values
    return (q * head_dim**-0.5, k, v, SplashAttentionConfig(**dict(config)).to_json()), options


WINDOW = {"attentiontype_local_sliding": True, "slide_window_size": 30}
SMALL = {name: 128 for name in vars(SplashAttentionConfig()) if name.startswith("sa_block")}
MESH = {"mesh": str({"device_ids": [0, 1], "mesh_shape": (2, 1), "axis_names": ("data", "fsdp")})}
CASES = {
    "all at once": lambda: call(150, 2, ids=True, config=WINDOW, attn_logits_soft_cap=2.0),
    "both ways": lambda: call(40, head_dim=64, causal=False),
    "a window both ways": lambda: call(260, config=WINDOW | SMALL, causal=False),
    "two backward kernels": lambda: call(
        256,
        dtype=torch.bfloat16,
        config={"sa_use_fused_bwd_kernel": False, "sa_k_layout": "SEQ_MINOR", **SMALL},
    ),
    "float16": lambda: call(40, dtype=torch.float16),
    "sharded": lambda: call(40, 2, ids=True, config=MESH),
}


@cases(CASES, quick=[("all at once", "cpu")])
def test_it_matches_torch(case, place):
    check(splash_attention, plain, *case(), place)


@pytest.mark.slow
def test_it_compiles(device):
    check_compiled(splash_attention, plain, *call(40), device)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"attentiontype_local_sliding": True}, "`slide_window_size` must be an integer"),
        ({"sa_q_layout": "ROWS"}, "`sa_q_layout` must be HEAD_DIM_MINOR or SEQ_MINOR"),
        ({"mesh": "data"}, "describes no mesh"),
        (MESH | {"qkv_partition_spec": (None, None, "data", None)}, "no shard would see all the keys"),
    ],
)
def test_mistakes_are_named(config, message):
    with pytest.raises(tp.KernelError, match=message):
        splash_attention(*call(8, config=config)[0])


def test_a_window_that_hides_one_corner_of_a_block_on_a_tpu():
    args, _ = call(256, heads=(1, 1), config=WINDOW | SMALL | {"slide_window_size": 254})
    with tp.simulate("v5e"):
        torch.testing.assert_close(splash_attention(*args), plain(*args), atol=1e-4, rtol=1e-4)

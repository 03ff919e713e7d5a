"""`chunk_gated_delta_rule` against its recurrence, a token at a time."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from compat.support import cases, check, check_compiled, ints
from torch.testing import assert_close

import torch_pallas as tp
from torch_pallas.compat import chunk_gated_delta_rule


def recurrence(
    q, k, v, g, beta, initial_state=None, cu_seqlens=None, use_qk_l2norm_in_kernel=False, **options
):
    dtype, (batch, length, heads, _) = q.dtype, v.shape
    q, k = (x.double().repeat_interleave(heads // x.shape[2], 2) for x in (q, k))
    if use_qk_l2norm_in_kernel:
        q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    spans = (
        [(b, 0, length) for b in range(batch)]
        if cu_seqlens is None
        else [(0, *x) for x in itertools.pairwise(cu_seqlens.tolist())]
    )
    out, states = torch.zeros(v.shape, dtype=torch.float64), []
    for n, (b, start, end) in enumerate(spans):
        state = (
            q.new_zeros(heads, q.shape[3], v.shape[3]) if initial_state is None else initial_state[n].double()
        )
        for t in range(start, end):
            state = state * g[b, t, :, None, None].exp()
            error = v[b, t] - torch.einsum("hd,hde->he", k[b, t], state)
            state = state + torch.einsum("h,hd,he->hde", beta[b, t].double(), k[b, t], error)
            out[b, t] = torch.einsum("hd,hde->he", q[b, t], state) * q.shape[3] ** -0.5
        states.append(state)
    return out.to(dtype), torch.stack(states).float() if options.get("output_final_state") else None


def tokens(batch=2, length=70, heads=(1, 2), dims=(16, 32), dtype=torch.float32):
    q, k = F.normalize(torch.randn(2, batch, length, heads[0], dims[0]), dim=-1).to(dtype)
    v = torch.randn(batch, length, heads[1], dims[1]).to(dtype)
    return q, k, v, -torch.rand(v.shape[:3]) / 4, torch.rand(v.shape[:3])


def with_states(count, dims=(16, 32)):
    return {"initial_state": torch.randn(count, 2, *dims), "output_final_state": True}


CALLS = {
    "plain": lambda: (tokens(), {}),
    "states": lambda: (tokens(), with_states(2) | {"use_qk_l2norm_in_kernel": True, "chunk_size": 32}),
    "packed": lambda: (
        tokens(1, 90),
        with_states(4) | {"cu_seqlens": ints(0, 37, 37, 53, 85), "chunk_size": 16},
    ),
    "bfloat16": lambda: (tokens(1, 130, (1, 2), (128, 128), torch.bfloat16), with_states(1, (128, 128))),
}


@cases(CALLS, quick={("packed", "cpu")})
def test_results_and_gradients(case, place):
    check(chunk_gated_delta_rule, recurrence, *case(), place)


@pytest.mark.slow
def test_on_a_device_and_compiled(device):
    check_compiled(chunk_gated_delta_rule, recurrence, tokens(), {"output_final_state": True}, device)


def test_keys_that_are_all_alike_are_solved_accurately():
    q, k, v, g, beta = tokens(1, 64)
    args = q, k[:, :1].expand_as(k), v, 0 * g, torch.ones_like(beta)
    assert_close(chunk_gated_delta_rule(*args)[0], recurrence(*args)[0])


@pytest.mark.parametrize(
    ("message", "batch", "options"),
    [
        ("must never fall", 1, {"cu_seqlens": ints(0, 37, 30, 53, 85), "chunk_size": 16}),
        ("the batch must be 1", 2, {"cu_seqlens": ints(0, 90)}),
        (r"`initial_state` must have shape \[sequences=2", 2, {}),
    ],
)
def test_bad_arguments_are_refused(message, batch, options):
    with pytest.raises(tp.KernelError, match=message):
        chunk_gated_delta_rule(*tokens(batch, 90), **with_states(4), **options)

"""Hold one of torch_xla's names against plain torch, on a device or on a simulated chip."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from eager import Eager
from judges import judged

import torch_pallas as tp
from torch_pallas.backends.place import family_of
from torch_pallas.ir.program import Program
from torch_pallas.targets import TARGETS

CHIPS = ("v5e", "sm90")


def cases(table, quick=()):
    """Every case on the CPU and on each chip. All but the `quick` pairs of case and place are slow."""
    assert all(name in table for name, _ in quick)
    return pytest.mark.parametrize(
        ("case", "place"),
        [
            pytest.param(
                case, place, id=f"{name}-{place}", marks=() if (name, place) in quick else pytest.mark.slow
            )
            for name, case in table.items()
            for place in ("cpu", *CHIPS)
        ],
    )


def check(kernel, reference, args, kwargs=None, place="cpu", gradients=True):
    """For a chip, ask its best judge and compare its simulation."""
    if place == "cpu":
        tp.testing.assert_matches(kernel, reference, args, kwargs, compile=False, gradients=gradients)
        return
    with tp.simulate(place):
        tp.testing.assert_matches(kernel, reference, args, kwargs, compile=False, gradients=gradients)
    lowered = tp.lower(kernel, args, kwargs, target=place, backward=gradients)
    assert lowered.payloads
    judged(lowered)


def check_compiled(kernel, reference, args, kwargs, device):
    args = [x.to(device) if isinstance(x, torch.Tensor) else x for x in args]
    backend = "aot_eager" if device == "cpu" else True
    tp.testing.assert_matches(kernel, reference, args, kwargs, compile=backend)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def attention(q, k, v, visible=None, bias=0, scale=1.0, soft_cap=None):
    """Attention over [..., heads, length, head_dim], in float32."""
    k, v = (x.float().repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = (q.float() @ k.mT + bias) * scale
    scores = scores if soft_cap is None else soft_cap * torch.tanh(scores / soft_cap)
    scores = scores if visible is None else scores.masked_fill(~visible, -torch.inf)
    return (scores.softmax(-1) @ v).to(q.dtype)


def _as_array(x):
    return x.float().numpy().astype(jnp.bfloat16) if x.dtype == torch.bfloat16 else x.numpy()


def _as_tensor(x):
    return torch.tensor(x.astype(np.float32)).bfloat16() if x.dtype == jnp.bfloat16 else torch.tensor(x)


def traced_for(target, function, *args, **kwargs):
    """Return the program that `target` gets, and so with its blocks and branches, and the tensors as arrays."""
    leaves, tree = jax.tree.flatten((args, kwargs))
    arrays = {n: _as_array(x.detach()) for n, x in enumerate(leaves) if isinstance(x, torch.Tensor)}
    arrays = {n: x.astype(jax.dtypes.canonicalize_dtype(x.dtype)) for n, x in arrays.items()}

    def flat(*given):
        args, kwargs = tree.unflatten((dict(enumerate(leaves)) | dict(zip(arrays, given))).values())
        return jax.tree.leaves(function(*args, **kwargs))

    with family_of(TARGETS[target]).tracing(TARGETS[target]):
        return Program.trace(flat, list(arrays.values())), list(arrays.values())


def with_numpy(kernel, target, *args, **kwargs):
    """Run a kernel, or a function of arrays, as it is traced for `target`. Several results come as a list."""
    program, arrays = traced_for(target, getattr(kernel, "__wrapped__", kernel), *args, **kwargs)
    first, *others = results = [_as_tensor(np.array(x)) for x in Eager()(program, *arrays)]
    return results if others else first

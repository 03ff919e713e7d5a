"""transformers' mixtures of experts, on `gmm`. No value is read on the host, and no row is scattered.

Each token is copied once for each of its experts, the copies are sorted by expert, and the results are put back.
With a mesh, each shard of the batch sorts its own tokens.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch.nn.functional as F

from torch_pallas.compat import blocks
from torch_pallas.compat.defining import own_kernel
from torch_pallas.compat.grouped import grouped_product, grouped_sums
from torch_pallas.compat.huggingface.shards import Sharding, in_compute_dtype, shared_length
from torch_pallas.compat.rows import moved_rows

_DECODING = 16  # tokens, up to which a call is most likely a step of decoding, whose size does not change


class Routes(NamedTuple):
    order: Any  # for each sorted row, which choice of which token it is
    places: Any  # the inverse
    experts: Any  # of each sorted row. A number past the last expert is one that another device holds
    sizes: Any  # rows for each expert


def experts(
    sharding: Sharding,
    module: Any,
    hidden_states: torch.Tensor,
    top_k_index: torch.Tensor,
    top_k_weights: torch.Tensor,
) -> torch.Tensor:
    def project(name: str, x: torch.Tensor) -> torch.Tensor:
        weight = getattr(module, name)
        bias = in_compute_dtype(getattr(module, f"{name}_bias"), weight.dtype) if module.has_bias else None
        x, weight = in_compute_dtype(x, weight.dtype), in_compute_dtype(weight, weight.dtype)
        arguments = {"x": x, "weight": weight, "bias": bias, "routes": routes}
        return sharding.call(
            _project,
            "b. - - b -> b.",
            arguments,
            is_first=name != "down_proj",
            is_transposed=module.is_transposed,
        )

    # Nearby numbers of tokens share a program. The spare ones choose no expert, and so cost no products.
    tokens, chosen = hidden_states.shape[0], top_k_index.int()
    if (extra := shared_length(tokens) - tokens) and tokens > _DECODING and sharding.mesh is None:
        hidden_states, top_k_weights = (F.pad(x, (0, 0, 0, extra)) for x in (hidden_states, top_k_weights))
        chosen = F.pad(chosen, (0, 0, 0, extra), value=module.num_experts)
    routes = Routes(*sharding.call(_route, "b. -> b b b b", {"chosen": chosen}, count=module.num_experts))
    rows = project("gate_up_proj" if module.has_gate else "up_proj", hidden_states)
    rows = project("down_proj", module._apply_gate(rows) if module.has_gate else module.act_fn(rows))
    if getattr(module, "has_post_expert_norm", False):
        rows = module._apply_post_expert_norm(rows, routes.experts.clamp(max=module.num_experts - 1).long())
    mixed = sharding.call(
        _combine, "b. b. b -> b.", {"rows": rows, "weights": top_k_weights, "routes": routes}
    )
    return mixed[:tokens].to(hidden_states.dtype)


def _no_routes(chosen: jax.Array, count: int) -> tuple[jax.Array, ...]:
    return tuple(jnp.zeros(size, np.int32) for size in (*[chosen.size] * 3, count))


@own_kernel(name="route_to_experts", blank=_no_routes)
def _route(chosen: jax.Array, count: int) -> tuple[jax.Array, ...]:
    chosen = jnp.clip(chosen.ravel(), 0, count)
    order = jnp.argsort(chosen, stable=True).astype(np.int32)
    if blocks.tpu():  # which scatters one element at a time
        sizes = jnp.sum(chosen == jnp.arange(count, dtype=np.int32)[:, None], 1, np.int32)
    else:
        sizes = jnp.zeros(count + 1, np.int32).at[chosen].add(1)[:count]
    return order, jnp.argsort(order).astype(np.int32), chosen[order], sizes


def _projected_shape(
    x: Any, weight: Any, bias: Any, routes: Routes, is_first: bool, is_transposed: bool
) -> Any:
    return routes.order.shape[0], weight.shape[2 if is_transposed else 1]


@own_kernel(_projected_shape, name="project_by_expert")
def _project(
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    routes: Routes,
    is_first: bool,
    is_transposed: bool,
) -> jax.Array:
    """`x` has a row for each token in the first projection, and the sorted rows in the second."""
    if is_first and len(x):
        x = moved_rows(x, routes.order // (len(routes.order) // len(x)), routes.places.reshape(len(x), -1))
    out = grouped_product(x, weight, routes.sizes, transpose_rhs=not is_transposed)
    return out if bias is None else out + _of_each_row(bias, routes.experts, routes.sizes)


@jax.custom_vjp
def _of_each_row(bias: jax.Array, experts: jax.Array, sizes: jax.Array) -> jax.Array:
    return jnp.pad(bias, ((0, 1), (0, 0))).at[experts].get(mode="clip")


_of_each_row.defvjp(
    lambda *args: (_of_each_row(*args), args[2]), lambda sizes, grad: (grouped_sums(grad, sizes), None, None)
)


@own_kernel(lambda rows, weights, routes: (weights.shape[0], rows.shape[1]), name="combine_experts")
def _combine(rows: jax.Array, weights: jax.Array, routes: Routes) -> jax.Array:
    parts = moved_rows(rows, routes.places, routes.order[:, None]).reshape(*weights.shape, rows.shape[1])
    return _weighted(parts, weights)


@functools.partial(jax.checkpoint, prevent_cse=False)  # or the backward would keep the rows in float32
def _weighted(parts: jax.Array, weights: jax.Array) -> jax.Array:
    return (parts.astype(np.float32) * weights.astype(np.float32)[..., None]).sum(1).astype(parts.dtype)

"""transformers' attention, with no array of queries by keys.

A model gets the very masks that it would get for `"eager"`, so one that slices them or computes its own attention
gives the same results. Each mask is built only if it is read. It carries its traced `mask_mod`, which is all that our
attention reads.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch
import torch.nn.functional as F

from torch_pallas.compat import blocks
from torch_pallas.compat.attention import bounds, rules
from torch_pallas.compat.attention.kernel import Term, TileRules, attend
from torch_pallas.compat.attention.mods import Bound
from torch_pallas.compat.attention.tiles import Lists, Tiles
from torch_pallas.compat.attention.tracing import Mod, trace
from torch_pallas.compat.checks import FLOATS, Check
from torch_pallas.compat.defining import like_attention, own_kernel
from torch_pallas.compat.huggingface.shards import Sharding, in_compute_dtype, shared_length
from torch_pallas.errors import KernelWarning, UnsupportedError

# Models pass these to every implementation, and the eager one ignores them or finds them in the mask.
_IGNORED = frozenset(
    """cache_position cu_seq_lens_k cu_seq_lens_q deterministic labels logits_to_keep max_length_k max_length_q
    num_items_in_batch output_hidden_states output_router_logits past_key_values position_embeddings position_ids
    return_dict seq_idx shift_labels sliding_window token_type_ids use_cache""".split()  # noqa: SIM905
)


class _LazyMask(torch.Tensor):
    """An additive mask, [batch, 1, queries, keys], that is built when anything but its shape or type is asked for."""

    build: Callable[[], torch.Tensor]
    dense: torch.Tensor | None = None
    _FACTS = frozenset(
        {"shape", "ndim", "dtype", "device", "dim", "size", "requires_grad", "is_meta", "layout"}
    )

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = (
            getattr(function.__self__, "__name__", "")
            if function.__name__ == "__get__"
            else function.__name__
        )
        if name in cls._FACTS:
            return super().__torch_function__(function, types, args, kwargs)
        args, kwargs = jax.tree.map(lambda x: x._built() if isinstance(x, cls) else x, (args, kwargs or {}))
        return function(*args, **kwargs)

    def _built(self) -> torch.Tensor:
        self.dense = self.build() if self.dense is None else self.dense
        return self.dense


def mask(eager: Callable[..., Any], causal: Callable[..., Any], **request: Any) -> torch.Tensor:
    """Return what `eager` would, with its traced function as `pallas_mod`."""
    build = functools.partial(eager, **request | {"allow_is_bidirectional_skip": False})
    shape = request["batch_size"], 1, request["q_length"], request["kv_length"]
    function, device = request.get("mask_function", causal), torch.device(request.get("device", "cpu"))
    offsets, padding = (
        (request.get("q_offset", 0), request.get("kv_offset", 0)),
        request.get("attention_mask"),
    )
    if padding is not None and padding.ndim != 2:
        return build()
    try:
        mod = _traced(function, shape[3], offsets, padding, shape[0], device)
    except UnsupportedError as error:
        warnings.warn(
            f"This mask is built as an array of queries by keys. {error}", KernelWarning, stacklevel=2
        )
        return build()
    if torch.compiler.is_compiling():
        made = build()  # the compiler drops it if nothing else uses it
    else:
        made = torch.empty((), dtype=request.get("dtype"), device=device).expand(shape).as_subclass(_LazyMask)
        made.build = build
    made.pallas_mod = mod
    return made


def packed_sequences(stock: Callable[..., Any], position_ids: torch.Tensor) -> torch.Tensor | None:
    """Number the sequences that are packed in each row, or return None if every row holds one.

    transformers takes a `cumsum` of bools, which torch_xla counts in 8 bits and labels as bools. No kernel can be
    called on that tensor, and sequences that are 256 apart would see each other.
    """
    if position_ids.device.type != "xla":
        return stock(position_ids)
    starts = F.pad((position_ids.diff() != 1).int(), (1, 0))
    return starts.cumsum(-1) if torch.compiler.is_compiling() or starts.bool().any() else None


def _traced(
    function: Callable[..., Any],
    kv_len: int,
    offsets: tuple[Any, Any],
    padding: torch.Tensor | None,
    batch: int,
    device: torch.device,
) -> Mod:
    """Trace the mask for lengths that are rounded up. What changes from one token to the next is in tensors."""
    extra, real = shared_length(kv_len) - kv_len, None
    is_shifted = any(isinstance(offset, torch.Tensor) or offset != 0 for offset in offsets)
    if padding is not None:
        real = F.pad(padding, (0, max(kv_len + offsets[1] - padding.shape[1], 0)))[
            :, offsets[1] : offsets[1] + kv_len
        ]
    elif extra:
        real = torch.ones(kv_len, dtype=torch.bool, device=device)
    real = F.pad(real.bool(), (0, extra)) if real is not None else None
    if is_shifted:
        offsets = tuple([x if isinstance(x, torch.Tensor) else torch.tensor(x).to(device) for x in offsets])

    def visible(b: Any, h: Any, q: Any, kv: Any) -> Any:
        seen = function(b, h.new_zeros(()), *((q + offsets[0], kv + offsets[1]) if is_shifted else (q, kv)))
        return seen if real is None else seen & (real[kv] if padding is None else real[b, kv])

    mod = trace(visible, device, narrows=True)
    grown = lambda x: [
        width
        for size in reversed(x.shape)
        for width in (0, 0 if size == batch else shared_length(size) - size)
    ]
    return Mod(mod.steps, tuple([F.pad(x, grown(x)) if any(grown(x)) else x for x in mod.tensors]))


def attention(
    sharding: Sharding,
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: torch.Tensor | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **options: object,
) -> tuple[torch.Tensor, None]:
    for name, option in options.items():
        if name not in _IGNORED and option is not None and option is not False:
            raise UnsupportedError(
                f"{type(module).__name__} passes `{name}`, which our attention does not have.",
                remedy='Use attn_implementation="eager" for this model.',
            )
    (batch, heads, q_len, head_dim), kv_len, given = query.shape, key.shape[2], attention_mask
    bias, device = position_bias, query.device
    is_untouched = hasattr(given, "pallas_mod") and getattr(given, "dense", None) is None
    if given is not None and is_untouched and given.shape[2:] == (q_len, kv_len):
        mod = given.pallas_mod
    else:
        causal = (
            given is None
            and q_len > 1
            and (getattr(module, "is_causal", False) if is_causal is None else is_causal)
        )
        mod = _traced(_causal if causal else _everything, kv_len, (0, 0), None, batch, device)
        if given is not None:
            bias = _as_bias(given, query, kv_len) if bias is None else bias + _as_bias(given, query, kv_len)

    rows, columns = shared_length(q_len) - q_len, shared_length(kv_len) - kv_len
    # Rotary embeddings leave queries and keys in float32 under autocast.
    q, k, v = (
        _grown(in_compute_dtype(x, value.dtype), more, 0)
        for x, more in ((query, rows), (key, columns), (value, columns))
    )
    if bias is not None:
        bias = bias.reshape(*[1] * (4 - bias.ndim), *bias.shape)
        bias = _grown(bias, rows if bias.shape[2] > 1 else 0, columns if bias.shape[3] > 1 else 0)
    seeds = torch.randint(2**31 - 1, (batch, heads), dtype=torch.int32, device=device) if dropout else None
    members = None if sharding.mesh is None else torch.arange(batch, dtype=torch.int32, device=device)
    out = sharding.call(
        _attend,
        "bh.. bh.. bh.. - BH.. h bh b -> bh..",
        {
            "q": q,
            "k": k,
            "v": v,
            "mask": mod,
            "bias": bias,
            "sinks": s_aux,
            "seeds": seeds,
            "members": members,
        },
        scale=head_dim**-0.5 if scaling is None else scaling,
        soft_cap=softcap,
        dropout=dropout,
    )
    return out[:, :, :q_len].transpose(1, 2).contiguous(), None


def _causal(b: Any, h: Any, q: Any, kv: Any) -> Any:
    return kv <= q


def _everything(b: Any, h: Any, q: Any, kv: Any) -> Any:
    return q >= 0


def _grown(x: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    return F.pad(x, (0, columns, 0, rows)) if rows or columns else x


def _as_bias(given: torch.Tensor, query: torch.Tensor, kv_len: int) -> torch.Tensor:
    bias = given[..., :kv_len]
    if bias.dtype == torch.bool:
        return torch.where(bias, query.new_zeros(()), -torch.inf)
    # transformers hides a key with the least finite number.
    return bias.masked_fill(bias <= torch.finfo(bias.dtype).min, -torch.inf)


@own_kernel(like_attention, name="transformers_attention")
def _attend(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    mask: Mod,
    bias: jax.Array | None,
    sinks: jax.Array | None,
    seeds: jax.Array | None,
    members: jax.Array | None,
    scale: float,
    soft_cap: float | None,
    dropout: float,
) -> jax.Array:
    """`members` says which of the whole batch these are, where they are a shard."""
    check = Check("attention")
    check.tensor("query", q, "batch heads q_len head_dim", FLOATS)
    check.tensor("key", k, "batch kv_heads kv_len head_dim")
    check.tensor("value", v, "batch kv_heads kv_len value_dim")
    check.grouped_heads()
    if bias is not None:
        check.tensor("attention_mask", bias, "batch heads q_len kv_len", FLOATS, spread=True)
    if not q.size * v.size:
        return jnp.zeros(like_attention(q, k, v), q.dtype)
    bound = Bound(mask, (*q.shape[:3], k.shape[2]), () if members is None else members[:1], clamps=True)
    is_heavy = bound.is_heavy or bias is not None or seeds is not None
    tiles, rest = bounds.limited(Tiles.of(q, v, is_heavy), bound.steps)
    # On a GPU, a test of each tile costs more than a mask of the keys alone.
    is_worth_testing = not blocks.is_gpu() or any("query" in bound.steps[n].inputs for n in rest)
    states = bounds.states_of(bound, tiles, rest) if rest and tiles.grid[1] > 1 and is_worth_testing else None
    applied = TileRules(
        rules.capped_and_biased(check.factor("softcap", soft_cap), bias),
        bound.rule(tiles, rest) if rest else None,
        None if seeds is None else rules.dropout(check.number("dropout", dropout), seeds),
        None
        if sinks is None
        else Term(check.tensor("s_aux", sinks.ravel(), "heads").astype("float32").reshape(1, -1, 1, 1)),
    )
    if states is not None and (tiles.behind, tiles.ahead) == (None, None):
        return attend(q, k, v, tiles, scale, applied, lists=Lists.of(states)).out
    return attend(q, k, v, tiles, scale, applied, states=states).out

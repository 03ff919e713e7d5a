"""`jax.random` with its default keys, computed on their words. The numbers are those of any other device."""

from typing import Any

import jax
import jax.numpy as jnp

from torch_pallas._private import mosaic_rules, random_keys
from torch_pallas._private.types import Array
from torch_pallas.ir.traits import RESHAPES, names
from torch_pallas.rewrites.rules import Table
from torch_pallas.rewrites.values import Site, Tracked

RULES = Table()
_WHY = "Mosaic takes one key at a time, and draws matrices of 32-bit words from it"
_MOVES = RESHAPES | names("slice dynamic_slice gather split unstack stack concatenate transpose select_n")


def _functions(value: Any) -> Any:
    return mosaic_rules.key_functions(value.dtype)


def _words(value: Tracked) -> Any:
    made = value.maker
    return made.first.array if made and made.name == "random_wrap" else jax.random.key_data(value.array)


def _keys(words: Array, like: Any) -> Any:
    return jax.random.wrap_key_data(words, impl=_functions(like).name)


def _fails(site: Site) -> bool:
    if site.name == "random_bits":
        is_plain = not site.first.shape and site.params["bit_width"] == 32 and len(site.params["shape"]) > 1
        return bool(_functions(site.first)) and not is_plain and len(site.eqn.outvars) == 1
    return bool(_functions(site.out) and (site.name == "random_split" or site.out.shape))


@RULES.rule(random_keys.OPERATIONS, "on its words", _WHY, _fails)
def _written_out(site: Site, *args: Any) -> Any:
    result = random_keys.written_out(
        site.eqn, *(_words(v) if _functions(v) else x for v, x in zip(site.inputs, args))
    )
    return [result] if site.eqn.primitive.multiple_results else result


@RULES.rule("random_clone", "left out", _WHY)
def _clone(site: Site, keys: Array) -> Any:
    return keys


@RULES.rule(_MOVES, "on its words", _WHY, lambda site: _functions(site.out))
def _move(site: Site, *args: Any) -> Any:
    def moved(word: int) -> Any:
        return site.bind(*(_words(v)[..., word] if _functions(v) else x for v, x in zip(site.inputs, args)))

    (count,) = _functions(site.out).key_shape
    return jax.tree.map(lambda *words: _keys(jnp.stack(words, -1), site.out), *map(moved, range(count)))

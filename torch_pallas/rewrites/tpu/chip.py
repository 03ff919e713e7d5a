"""What the rules know about the chip and the installed stack, and the kinds of primitive."""

from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
import numpy as np

from torch_pallas._private import mosaic_rules
from torch_pallas._private.types import Equation
from torch_pallas.rewrites.tpu.choices import Choices
from torch_pallas.rewrites.values import Site
from torch_pallas.targets import TpuTarget

SUBLANES, LANES = 8, 128


@dataclass(frozen=True)
class Chip:
    target: TpuTarget
    early: bool  # the limits of jax 0.7.1 and libtpu 0.0.21 apply
    choices: Choices = field(default_factory=Choices)

    @property
    def generation(self) -> int:
        return self.target.generation

    @property
    def gathers_sublanes(self) -> bool:
        return self.generation >= 5

    def masks(self, dtype: Any) -> bool:
        """Whether it can select single elements of a type that packs several into a word."""
        return bits(dtype) >= {3: 32, 4: 16}.get(self.generation, 8)

    def lacks(self, eqn: Equation) -> bool:
        return not mosaic_rules.has_lowering(eqn)

    def __str__(self) -> str:
        return self.target.name


def lacks_rule(site: Site) -> bool:
    return bool(site.chip.lacks(site.eqn))


def is_float(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


def is_integer(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.integer))


def is_unsigned(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.unsignedinteger))


def bits(dtype: Any) -> int:
    """Return the width of a number. Booleans, keys and semaphores count as 32 bits."""
    if not isinstance(dtype, np.dtype | type):
        return 32
    return int(
        jnp.finfo(dtype).bits if is_float(dtype) else jnp.iinfo(dtype).bits if is_integer(dtype) else 32
    )


def is_packed(dtype: Any) -> bool:
    return bits(dtype) < 32


def is_word(dtype: Any) -> bool:
    """Whether each element fills a 32-bit word of a vector register."""
    return not is_packed(dtype) and dtype != jnp.bool_

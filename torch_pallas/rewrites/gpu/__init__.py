"""Operations that Triton lacks, written in JAX with those that it has."""

from torch_pallas.rewrites.gpu import numbers, orders, stencils

EXPANSIONS = {**numbers.EXPANSIONS, **orders.EXPANSIONS, **stencils.EXPANSIONS}

__all__ = ["EXPANSIONS"]

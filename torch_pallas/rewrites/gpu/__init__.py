"""Operations that Triton lacks, written in JAX with those that it has."""

from torch_pallas.rewrites.gpu import algebra, numbers, orders, shapes, stencils

EXPANSIONS = {
    name: expansion
    for family in (algebra, numbers, orders, shapes, stencils)
    for name, expansion in family.EXPANSIONS.items()
}

__all__ = ["EXPANSIONS"]

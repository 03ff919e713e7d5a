"""XLA's own matrix products: plain, ragged and convolutions."""

import math
from collections.abc import Sequence

import numpy as np
from jax import ShapeDtypeStruct as Array

from torch_pallas._private import jaxprs
from torch_pallas._private.types import Equation
from torch_pallas.costs import operations
from torch_pallas.costs.chips import Product
from torch_pallas.costs.fusion import Graph, Node
from torch_pallas.costs.registers import plain_bytes
from torch_pallas.costs.tables import Tables

_RAGGED_TILE = 512  # the side of the blocks of a TPU's ragged_dot


def add(graph: Graph, eqn: Equation, operands: Sequence[Node], tables: Tables, runs: float) -> Node:
    left, right, result = (Array(a.aval.shape, a.aval.dtype) for a in (*eqn.invars[:2], eqn.outvars[0]))
    kind = operations.product_kind([left.dtype, right.dtype], str(eqn.params["precision"]))
    if eqn.primitive.name == "ragged_dot_general":
        return _ragged(graph, eqn, result, kind, operands, tables, runs)
    if eqn.primitive.name == "dot_general":
        sizes = operations.product_sizes(eqn)
    else:
        n = max(right.shape[eqn.params["dimension_numbers"].rhs_spec[0]], 1)
        sizes = 1, result.size // n, right.size // n, n
    node = add_sized(graph, sizes, kind, result, operands, runs)
    node.location = jaxprs.location_of(eqn)
    return node


def add_sized(
    graph: Graph,
    sizes: tuple[int, int, int, int],
    kind: Product,
    result: Array,
    operands: Sequence[Node],
    runs: float,
) -> Node:
    """`sizes` are the batch, m, k and n. XLA turns a product with a vector into a multiplication and a sum."""
    batch, m, k, n = sizes
    if m == n == 1 or k == 1:
        terms = operations.elementwise(
            "mul", Array((batch * m * k * n,), np.float32), graph.chip, 1 + (k > 1)
        )
        return graph.add("fold" if k > 1 else "map", result, operands, terms, runs)
    # XLA may let either operand's rows pass through the unit.
    demands = [operations.matrix_product(batch, *sides, kind, graph.chip) for sides in ((m, k, n), (n, k, m))]
    return graph.add(
        "product", result, operands, min(demands, key=lambda own: own.cycles.get("matrix", 0)), runs
    )


def _ragged(
    graph: Graph,
    eqn: Equation,
    result: Array,
    kind: Product,
    operands: Sequence[Node],
    tables: Tables,
    runs: float,
) -> Node:
    """A TPU has a kernel that visits each tile of rows once for each group in it. A GPU masks all rows for each group.

    So did a v5p in the recorded times, unless the right operand was transposed.
    """
    numbers, (left, right, groups) = (
        eqn.params["ragged_dot_dimension_numbers"],
        (a.aval for a in eqn.invars[:3]),
    )
    (summed, other_summed), (batch, other_batch) = numbers.dot_dimension_numbers
    [ragged], count, chip = numbers.lhs_ragged_dimensions, groups.shape[-1], graph.chip
    others = (*other_summed, *other_batch, *numbers.rhs_group_dimensions)
    n = math.prod(size for axis, size in enumerate(right.shape) if axis not in others)
    rows = left.shape[ragged]
    width = left.size // max(rows, 1)
    is_dense = chip.is_gpu or (chip.cores > 1 and (ragged in summed or right.ndim - 1 not in other_summed))
    if ragged in batch:
        visited = rows
    elif is_dense:
        graph.assume(
            "XLA is taken to compute a `ragged_dot` as one masked product of all the rows for each group."
        )
        visited = count * rows
    else:
        sizes = tables.values(2) if len(groups.shape) == 1 else None
        if sizes is None:
            graph.assume(
                "The group sizes of a `ragged_dot` have no values, so the work is taken to be full and even."
            )
            sizes = np.diff(np.arange(count + 1) * rows // max(count, 1))
        tile, ends = min(_RAGGED_TILE, max(rows, 1)), np.minimum(np.cumsum(sizes), rows)
        visited = tile * int(np.sum((-(-ends // tile) - (ends - sizes) // tile) * (sizes > 0)))
    m, k = (width, visited) if ragged in summed else (visited, width)
    demand = operations.matrix_product(1, m, k, n, kind, chip)
    cycles = demand.times(1 / chip.fit.xla_ragged).cycles
    useful = 2 * left.size * n
    node = graph.add("library", result, operands, operations.Demand(cycles, useful, useful), runs)
    node.location = jaxprs.location_of(eqn)
    if is_dense:
        masked = [width, n] if ragged in summed else [width]
        node.spilled = 2 * plain_bytes((visited - rows, sum(masked)), left.dtype)
    else:
        tiles = visited * width * n / _RAGGED_TILE**3
        blocks = tiles * plain_bytes((2, _RAGGED_TILE, _RAGGED_TILE), left.dtype)
        node.spilled = max(round(blocks) - sum(operand.bytes for operand in operands), 0)
    return node

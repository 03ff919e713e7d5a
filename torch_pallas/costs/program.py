"""The estimate of a repaired program: its kernels, and XLA's work around them."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
from jax import ShapeDtypeStruct as Array

from torch_pallas._private import jaxprs, meshes, mosaic
from torch_pallas._private.gpu import back_end_of
from torch_pallas._private.types import Atom, Equation, Literal
from torch_pallas.costs import gpu, operations, tpu
from torch_pallas.costs.chips import Chip, chip_of
from torch_pallas.costs.estimate import Estimate, Part, merged
from torch_pallas.costs.fusion import Graph, Kind, Node
from torch_pallas.costs.operations import Demand
from torch_pallas.costs.registers import SUBLANES, plain_bytes
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.program import Program
from torch_pallas.ir.read import read
from torch_pallas.ir.record import Call
from torch_pallas.ir.regions import KERNELS, Loop, Region, regions
from torch_pallas.ir.walk import Domain, Visit, walk
from torch_pallas.targets import TARGETS, GpuTarget, Target, TpuTarget

Kernels = dict[Equation, Part]  # those that have been estimated, since a model calls each many times

_KINDS: dict[str, Kind] = {
    **dict.fromkeys(operations.FREE, "view"),
    "bitcast_convert_type": "map",  # a kernel's operand must have the kernel's type, so XLA copies it
    **dict.fromkeys(("broadcast_in_dim", "iota"), "spread"),
    **dict.fromkeys(("slice", "dynamic_slice", "gather", "split"), "slice"),
    **dict.fromkeys(("dot_general", "dot", "convolution", "conv_general_dilated"), "product"),
}
_FOLDS = ("reduce", "arg", "cum", "sort", "top_k", "batch_norm", "custom_call", "select_and")
_COLLECTIVES = ("all_", "psum", "pmax", "pmin", "ppermute", "collective", "reduce_scatter")
_MOVES = frozenset({"reshape", "transpose", "pad", "concatenate", "rev", "constant"})


def estimate_program(program: Program, target: Target, written: Program | None = None) -> Estimate:
    """Call this in the target's tracing context. Given the program as `written`, it says what to change there."""
    graph = Graph(chip_of(target), meshes.device_count(program.jaxpr))
    arguments = [graph.add("stored", aval) for aval in program.in_avals]
    results = add(graph, program, target, arguments, 1, {}, written.calls if written else None)
    return summed(program.name, target, graph, arguments, results, dict(enumerate(program.donated)))


def matrix_flops(program: Program) -> int:
    """The FLOPs of a program's matrix products, which no chip changes."""
    return sum(part.matrix_flops for part in estimate_program(program, TARGETS["v5e"]).kernels)


def add(
    graph: Graph,
    program: Program,
    target: Target,
    arguments: Sequence[Node],
    runs: float,
    kernels: Kernels,
    written: Sequence[Call] | None,
) -> list[Node]:
    """Add a run of the program to the graph, and return its results."""
    building, jaxpr = (
        _Building(program.name, graph, target, runs, kernels, written),
        jaxprs.opened(program.jaxpr),
    )
    constants = [building.constant(*pair) for pair in zip(jaxpr.constvars, jaxprs.constants(program.jaxpr))]
    return walk(
        jaxpr, building, {**dict(zip(jaxpr.constvars, constants)), **dict(zip(jaxpr.invars, arguments))}
    ).results


def summed(
    name: str,
    target: Target,
    graph: Graph,
    arguments: Sequence[Node],
    results: Sequence[Node],
    in_place: Mapping[int, int],
) -> Estimate:
    """`in_place` holds, for each result that reuses an argument's memory, the position of that argument."""
    graph.copy_before_writing(set(arguments) - {arguments[position] for position in in_place.values()})
    parts = merged([*graph.kernels, *graph.fusions(results)])
    if graph.devices > 1:
        graph.assume(
            f"The figures are for one of {graph.devices} devices, with XLA's arrays split evenly among them."
        )
    assumed = [f"{part.name}: {text}" for part in parts for text in part.assumptions]
    fresh = {node for position, node in enumerate(results) if position not in in_place} - set(arguments)
    return Estimate(
        name,
        target.name,
        parts,
        sum(node.bytes for node in arguments),
        sum(node.bytes for node in fresh),
        graph.temp_bytes([*arguments, *results]),
        tuple(dict.fromkeys([*assumed, *graph.assumptions])),
    )


def kind_of(name: str, sources: Sequence[Array], result: Array, chip: Chip) -> Kind:
    """How XLA treats the operation that JAX calls `name`."""
    if name == "reshape" and (chip.is_gpu or _has_same_tiles(sources[0].shape, result.shape)):
        return "view"
    if name == "dynamic_update_slice" or name.startswith("scatter"):
        return "update"
    return _KINDS.get(name) or ("fold" if name.startswith(_FOLDS + _COLLECTIVES) else "map")


def _has_same_tiles(*shapes: Sequence[int]) -> bool:
    """Whether reshaping between these leaves a TPU's memory as it is."""
    tiles = [[1, 1, *(size for size in shape if size != 1)][-2:] for shape in shapes]
    (rows, lanes), (other_rows, other_lanes) = tiles
    return lanes == other_lanes and (rows == other_rows or not rows % SUBLANES + other_rows % SUBLANES)


def demand_of(
    name: str, kind: Kind, sources: Sequence[Array], results: Sequence[Array], graph: Graph
) -> Demand:
    """XLA lays its own arrays out to fill the registers, so only their sizes count."""
    if name.startswith(_COLLECTIVES):
        graph.assume("The time for which devices talk to each other is not counted.")
    if kind in ("view", "spread", "slice", "update") or name in _MOVES:
        return Demand()
    largest = max([*results, *sources], key=lambda array: array.size)
    flat = Array((largest.size,), largest.dtype)
    if name.startswith(operations.NETWORKS):
        return operations.network(name, flat, largest.shape[-1], graph.chip)
    return operations.elementwise(name, flat, graph.chip)


def _array(atom: Atom) -> Array:
    dtype = getattr(atom.aval, "dtype", None)
    return Array(getattr(atom.aval, "shape", ()), dtype if isinstance(dtype, np.dtype) else np.int32)


class _Building(Domain[Node]):
    def __init__(
        self,
        name: str,
        graph: Graph,
        target: Target,
        runs: float,
        kernels: Kernels,
        written: Sequence[Call] | None,
    ) -> None:
        self.graph, self.target, self.runs, self.kernels, self.written = graph, target, runs, kernels, written
        self.name = name
        self.tables: dict[Node, np.ndarray] = {}  # constant integers, which may steer a kernel

    def unknown(self, var: Atom) -> Node:
        return self.graph.add("stored", _array(var))

    def literal(self, atom: Literal) -> Node:
        return self.constant(atom, atom.val) if _array(atom).shape else self.graph.add("spread", _array(atom))

    def constant(self, var: Atom, value: object) -> Node:
        node = self.unknown(var)
        if _array(var).dtype.kind in "biu" and isinstance(var.aval.dtype, np.dtype):
            self.tables[node] = np.asarray(value)
        return node

    def transfer(self, visit: Visit[Node]) -> Sequence[Node]:
        eqn, name, args = visit.eqn, visit.name, visit.args
        if name == "launch":
            return self.other(visit)
        sources, results = [*map(_array, eqn.invars)], [*map(_array, eqn.outvars)]
        if not results:
            return []
        kind = kind_of(name, sources, results[0], self.graph.chip)
        if kind == "view" or (name == "convert_element_type" and args[0] in self.tables):
            return args[: len(results)]
        demand = (
            self._product(eqn) if kind == "product" else demand_of(name, kind, sources, results, self.graph)
        )
        line = jaxprs.location_of(eqn)
        return [
            self.graph.add(kind, array, args, None if position else demand, self.runs, line)
            for position, array in enumerate(results)
        ]

    def _product(self, eqn: Equation) -> Demand:
        if eqn.primitive.name == "dot_general":
            return operations.demand_of(eqn, self.graph.chip)
        weights, result = _array(eqn.invars[1]), _array(eqn.outvars[0])
        n = max(weights.shape[eqn.params["dimension_numbers"].rhs_spec[0]], 1)
        kind = operations.product_kind([weights.dtype], str(eqn.params["precision"]))
        return operations.matrix_product(1, result.size // n, weights.size // n, n, kind, self.graph.chip)

    def branch(self, visit: Visit[Node], branches: Sequence[Region]) -> Sequence[Node]:
        platforms, here = visit.eqn.params.get("branches_platforms"), getattr(self.target, "platform", "tpu")
        if platforms is not None:
            chosen = [branch for names, branch in zip(platforms, branches) if not names or here in names]
            return visit.enter((chosen or branches)[0]).results
        self.graph.assume(
            "Data decides a branch around the kernels: each side is taken to run equally often."
        )
        with self._times(1 / len(branches)):
            return self._stored(visit, [node for branch in branches for node in visit.enter(branch).results])

    def loop(self, visit: Visit[Node], loop: Loop) -> Sequence[Node]:
        if loop.length is None:
            self.graph.assume(
                "Data decides the length of a loop around the kernels: it is taken to make 1 turn."
            )
        with self._times(1 if loop.length is None else loop.length):
            return self._stored(visit, visit.enter(loop.body, loop.split(visit.args).carry).results)

    def scope(self, visit: Visit[Node], body: Region) -> Sequence[Node]:
        return visit.enter(body).results

    def other(self, visit: Visit[Node]) -> Sequence[Node]:
        eqn = visit.eqn
        if visit.name == "shard_map":
            with self.graph.per_device():
                return visit.enter(regions(eqn)[0]).results
        if visit.name not in KERNELS and visit.name != "launch":
            return self._stored(
                visit, [node for region in regions(eqn) for node in visit.enter(region).results]
            )
        if eqn not in self.kernels:
            self.kernels[eqn] = replace(self._kernel(visit), owner=self.name)
        self.graph.kernels.append(self.kernels[eqn].times(self.runs))
        args, results = visit.args, self._stored(visit, [])
        for node, atom in zip([*args, *results], [*eqn.invars, *eqn.outvars]):
            self.graph.tile(node, _array(atom))
        for source, result in (
            eqn.params.get("input_output_aliases", ()) if visit.name == "pallas_call" else ()
        ):
            results[result].reuses = args[source + eqn.params["grid_mapping"].num_dynamic_grid_bounds]
        return results

    def _kernel(self, visit: Visit[Node]) -> Part:
        eqn, target = visit.eqn, self.target
        if isinstance(target, GpuTarget) and visit.name == "launch":
            return gpu.estimate_call(eqn.params["kernel"].call, target, eqn.params["kernel"].programs)
        if (
            isinstance(target, GpuTarget)
            and visit.name == "pallas_call"
            and back_end_of(read(eqn)) != "mosaic_gpu"
        ):
            call = read(eqn)
            programs = math.prod(call.grid[axis] or 1 for axis in analyse(call).independent_axes)
            return gpu.estimate_call(call, target, programs)
        if isinstance(target, TpuTarget) and visit.name == "pallas_call" and mosaic.is_tensor_core_call(eqn):
            call = read(eqn)
            given = zip(visit.args[call.dynamic_sizes :], call.prefetch)
            tables = [
                self.tables[node].reshape(table.shape) if node in self.tables else None
                for node, table in given
            ]
            return tpu.estimate_call(call, target, tables, self.written)
        own = eqn.params.get("meshes") or [eqn.params.get("mesh")]
        name, line = str(eqn.params.get("name") or "kernel"), jaxprs.location_of(eqn)
        if isinstance(target, TpuTarget) and [type(mesh).__name__ for mesh in own] == ["TensorCoreMesh"]:
            cores = math.prod(own[0].shape.values())
            return replace(
                tpu.estimate_on_cores(regions(eqn)[0].jaxpr, cores, target), name=name, location=line
            )
        moved = sum(
            plain_bytes(array.shape, array.dtype) for array in map(_array, (*eqn.invars, *eqn.outvars))
        )
        seconds = moved / self.graph.chip.hbm_bandwidth
        assumed = (
            "There is no model of such a kernel's body: it is taken only to read and write each array once."
        )
        return Part(name, seconds, 0, 0, moved, {"memory": seconds}, location=line, assumptions=(assumed,))

    def _stored(self, visit: Visit[Node], inside: Sequence[Node]) -> list[Node]:
        return [self.graph.add("stored", _array(var), [*visit.args, *inside]) for var in visit.eqn.outvars]

    @contextlib.contextmanager
    def _times(self, factor: float) -> Iterator[None]:
        outer, self.runs = self.runs, self.runs * factor
        yield
        self.runs = outer

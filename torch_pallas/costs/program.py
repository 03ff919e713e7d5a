"""The estimate of a repaired program: its kernels, and XLA's work around them."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np
from jax import ShapeDtypeStruct as Array

from torch_pallas._private import jaxprs, meshes, mosaic
from torch_pallas._private.types import Atom, Equation, Literal
from torch_pallas.costs import gpu, operations, products, tables, tpu
from torch_pallas.costs.chips import Chip, chip_of
from torch_pallas.costs.estimate import Estimate, Part, merged
from torch_pallas.costs.filling import even_groups
from torch_pallas.costs.fusion import Graph, Kind, Node
from torch_pallas.costs.operations import Demand
from torch_pallas.costs.registers import LANES, SUBLANES, plain_bytes
from torch_pallas.costs.tables import Known, Tables
from torch_pallas.ir.program import Program
from torch_pallas.ir.read import read
from torch_pallas.ir.record import Call
from torch_pallas.ir.regions import KERNELS, Loop, Region, regions
from torch_pallas.ir.walk import Domain, Visit, walk
from torch_pallas.targets import TARGETS, GpuTarget, Target, TpuTarget

# Those that have been estimated, since a model calls each many times. A key holds the ids of the known arguments.
Kernels = dict[tuple[Equation, tuple[int, ...]], tuple[Part, Tables]]

_KINDS: dict[str, Kind] = {
    **dict.fromkeys(operations.FREE, "view"),
    "bitcast_convert_type": "map",  # a kernel's operand must have the kernel's type, so XLA copies it
    **dict.fromkeys(("broadcast_in_dim", "iota"), "spread"),
    **dict.fromkeys(("slice", "dynamic_slice", "gather", "split"), "slice"),
    **dict.fromkeys(
        ("dot_general", "dot", "convolution", "conv_general_dilated", "ragged_dot_general"), "product"
    ),
}
_FOLDS = ("reduce", "arg", "cum", "sort", "top_k", "batch_norm", "custom_call", "select_and")
_COLLECTIVES = ("all_", "psum", "pmax", "pmin", "ppermute", "collective", "reduce_scatter")
_MOVES = frozenset({"reshape", "transpose", "pad", "concatenate", "rev", "constant"})


class Argument(NamedTuple):
    name: str | None = None  # as the user calls it
    values: np.ndarray | None = None  # of integers that may steer a kernel


def estimate_program(
    program: Program,
    target: Target,
    written: Program | None = None,
    given: Sequence[Argument] = (),
    *,
    compiles: bool = False,
) -> Estimate:
    """Call this in the target's tracing context. Given the program as `written`, it says what to change there.

    `given` describes the first arguments. With `compiles`, an H100's kernels are compiled and their machine code read.
    """
    graph = Graph(chip_of(target), meshes.device_count(program.jaxpr), compiles)
    arguments = [graph.add("stored", aval) for aval in program.in_avals]
    given = [*given, *[Argument()] * (len(arguments) - len(given))]
    for position, (rows, sizes) in even_groups(program).items():
        if given[position].values is None:
            name = given[position].name or f"argument {position}"
            given[position] = Argument(name, sizes)
            graph.guesses[name] = (
                f"`{name}` has no values, so the work is taken to be full and even: {rows} rows in {len(sizes)} groups."
            )
    results = add(graph, program, target, arguments, 1, {}, written.calls if written else None, given)
    return summed(program.name, target, graph, arguments, results, dict(enumerate(program.donated)), given)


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
    given: Sequence[Argument] = (),
) -> list[Node]:
    """Add a run of the program to the graph, and return its results."""
    building, jaxpr = (
        _Building(program.name, graph, target, runs, kernels, written),
        jaxprs.opened(program.jaxpr),
    )
    known = dict(
        zip(jaxpr.constvars, map(building.constant, jaxpr.constvars, jaxprs.constants(program.jaxpr)))
    )
    for var, node, (name, values) in zip(
        jaxpr.invars, arguments, itertools.chain(given, itertools.repeat(Argument()))
    ):
        known[var] = _Made(node, None if values is None else _known(var, values), name)
    return [made.node for made in walk(jaxpr, building, known).results]


def summed(
    name: str,
    target: Target,
    graph: Graph,
    arguments: Sequence[Node],
    results: Sequence[Node],
    in_place: Mapping[int, int],
    given: Sequence[Argument] = (),
) -> Estimate:
    """`in_place` holds, for each result that reuses an argument's memory, the position of that argument."""
    graph.copy_before_writing(set(arguments) - {arguments[position] for position in in_place.values()})
    parts = merged([*graph.kernels, *graph.fusions(results)])
    overwritten = [
        f"`{name}`" for node, (name, _) in zip(arguments, given) if name and node in graph.copied_arguments
    ]
    if overwritten:
        advice = (
            f"A kernel overwrites {' and '.join(overwritten)}, which is copied first. `mutates=` spares that."
        )
        parts = tuple(
            replace(part, advice=(advice,)) if part.name == "XLA's copies" else part for part in parts
        )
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
    if (
        name == "reshape"
        and result.shape[-1:] != sources[0].shape[-1:]
        and min(result.shape[-1:] + sources[0].shape[-1:]) >= LANES
    ):
        return "library"  # XLA copies the array into other tiles, in a pass of its own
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


class _Made(NamedTuple):
    node: Node
    known: Known | None = None
    name: str | None = None  # of the one argument of the user's that it comes from


def _known(var: Atom, value: object) -> np.ndarray | None:
    array = _array(var)
    is_plain = isinstance(var.aval.dtype, np.dtype) and not isinstance(value, jax.core.Tracer)
    return np.asarray(value).astype(array.dtype) if is_plain and array.size <= tables.LARGEST else None


def _values(visit: Visit[_Made]) -> list[Known | None]:
    """A shard is not the array that was known."""
    pairs = zip(visit.args, visit.eqn.invars)
    return [made.known if tables.shape_of(made.known) == _array(atom).shape else None for made, atom in pairs]


def _source(visit: Visit[_Made]) -> str | None:
    names = {made.name for made in visit.args if made.name or made.known is None}
    return names.pop() if len(names) == 1 else None


class _Building(Domain[_Made]):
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

    def unknown(self, var: Atom) -> _Made:
        return _Made(self.graph.add("stored", _array(var)))

    def literal(self, atom: Literal) -> _Made:
        return self.constant(atom, atom.val)

    def constant(self, var: Atom, value: object) -> _Made:
        return _Made(
            self.graph.add("stored" if _array(var).shape else "spread", _array(var)), _known(var, value)
        )

    def transfer(self, visit: Visit[_Made]) -> Sequence[_Made]:
        eqn, name, args = visit.eqn, visit.name, [made.node for made in visit.args]
        if name == "launch":
            return self.other(visit)
        sources, results = [*map(_array, eqn.invars)], [*map(_array, eqn.outvars)]
        if not results:
            return []
        kind, line = kind_of(name, sources, results[0], self.graph.chip), jaxprs.location_of(eqn)
        if kind == "view":
            nodes = args[: len(results)]
        elif kind == "product":
            nodes = [products.add(self.graph, eqn, args, Tables(_values(visit)), self.runs)]
        else:
            demand = demand_of(name, kind, sources, results, self.graph)
            nodes = [
                self.graph.add(kind, array, args, None if position else demand, self.runs, line)
                for position, array in enumerate(results)
            ]
            if name.startswith("reduce_") and min(eqn.params.get("axes") or [-1]) == len(results[0].shape):
                nodes[0].row = sources[0].size / max(results[0].size, 1)
        is_local = not name.startswith((*_COLLECTIVES, "axis_index"))
        known = tables.computed(eqn, _values(visit) if is_local else [None])
        return list(map(_Made, nodes, known, itertools.repeat(_source(visit))))

    def branch(self, visit: Visit[_Made], branches: Sequence[Region]) -> Sequence[_Made]:
        platforms, here = visit.eqn.params.get("branches_platforms"), getattr(self.target, "platform", "tpu")
        if platforms is not None:
            chosen = [branch for names, branch in zip(platforms, branches) if not names or here in names]
            return visit.enter((chosen or branches)[0]).results
        if (index := Tables(_values(visit)[:1]).values(0)) is not None:
            return visit.enter(branches[int(np.clip(index, 0, len(branches) - 1))]).results
        self.graph.assume(
            "Data decides a branch around the kernels: each side is taken to run equally often."
        )
        with self._times(1 / len(branches)):
            return self._stored(visit, [made for branch in branches for made in visit.enter(branch).results])

    def loop(self, visit: Visit[_Made], loop: Loop) -> Sequence[_Made]:
        starts, length = loop.split(visit.args).carry, loop.length
        if length is None and loop.bound is not None:
            ends = Tables([starts[loop.bound[0]].known, visit.facts[loop.bound[1]].known])
            first, last = ends.values(0), ends.values(1)
            length = None if first is None or last is None else max(int(last - first), 0)
        if length is None:
            self.graph.assume(
                "Data decides the length of a loop around the kernels: it is taken to make 1 turn."
            )
        with self._times(1 if length is None else length):
            ends_of_a_turn = visit.enter(loop.body, [_Made(start.node) for start in starts]).results
        return self._stored(visit, ends_of_a_turn)

    def scope(self, visit: Visit[_Made], body: Region) -> Sequence[_Made]:
        return visit.enter(body).results

    def other(self, visit: Visit[_Made]) -> Sequence[_Made]:
        eqn = visit.eqn
        if visit.name == "shard_map":
            with self.graph.per_device():
                return visit.enter(regions(eqn)[0]).results
        if visit.name not in KERNELS and visit.name != "launch":
            return self._stored(
                visit, [made for region in regions(eqn) for made in visit.enter(region).results]
            )
        sizes = eqn.params["grid_mapping"].num_dynamic_grid_bounds if visit.name == "pallas_call" else 0
        for made in visit.args:
            if made.name in self.graph.guesses and made.known is not None:
                self.graph.assume(self.graph.guesses[made.name])
        known = Tables(_values(visit), sizes, [made.name for made in visit.args])
        if (key := (eqn, tuple(map(id, known.known)))) not in self.kernels:
            self.kernels[key] = replace(self._kernel(eqn, known), owner=self.name), known
        self.graph.kernels.append(self.kernels[key][0].times(self.runs))
        args, results = visit.args, [_Made(made.node) for made in self._stored(visit, [])]
        for made, atom in zip([*args, *results], [*eqn.invars, *eqn.outvars]):
            self.graph.tile(made.node, _array(atom))
        for source, result in (
            eqn.params.get("input_output_aliases", ()) if visit.name == "pallas_call" else ()
        ):
            results[result].node.reuses = args[source + sizes].node
        return results

    def _kernel(self, eqn: Equation, known: Tables) -> Part:
        target, kind = self.target, eqn.primitive.name
        if isinstance(target, GpuTarget) and kind == "launch":
            return gpu.estimate_launch(eqn.params["kernel"], target, known, self.graph.compiles)
        if isinstance(target, TpuTarget) and kind == "pallas_call" and mosaic.is_tensor_core_call(eqn):
            return tpu.estimate_call(read(eqn), target, known, self.written)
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

    def _stored(self, visit: Visit[_Made], inside: Sequence[_Made]) -> list[_Made]:
        sources = [made.node for made in (*visit.args, *inside)]
        nodes = [self.graph.add("stored", _array(var), sources) for var in visit.eqn.outvars]
        return list(
            map(_Made, nodes, tables.computed(visit.eqn, _values(visit)), itertools.repeat(_source(visit)))
        )

    @contextlib.contextmanager
    def _times(self, factor: float) -> Iterator[None]:
        outer, self.runs = self.runs, self.runs * factor
        yield
        self.runs = outer

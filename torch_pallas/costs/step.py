"""The estimate of a whole torch_xla graph. Its kernels are known by the programs that they came from."""

import math
import re
from collections.abc import Hashable, Mapping, Sequence

from torch_pallas._private import hlo_view
from torch_pallas._private.hlo_view import Block, Operation
from torch_pallas.costs import operations, products, program
from torch_pallas.costs.chips import Product, chip_of
from torch_pallas.costs.estimate import Estimate
from torch_pallas.costs.fusion import Graph, Node
from torch_pallas.ir.program import Program
from torch_pallas.targets import Target

# JAX's names, by which the tables of kinds and costs go.
_NAMES = {
    "exponential": "exp",
    "exponential_minus_one": "expm1",
    "log_plus_one": "log1p",
    "divide": "div",
    "remainder": "rem",
    "power": "pow",
    "sine": "sin",
    "cosine": "cos",
    "convert": "convert_element_type",
    "select": "select_n",
    "broadcast": "broadcast_in_dim",
    "reverse": "rev",
    "reduce": "reduce_sum",
    "rng_bit_generator": "random_bits",
    "bitcast_convert": "bitcast",
}
# A node for an array, and a list for a tuple.
NodeTree = Node | list["NodeTree"]


def estimate_step(name: str, stablehlo: str, programs: Mapping[str, Program], target: Target) -> Estimate:
    """`programs` holds the repaired program of each function of the module that is one of ours."""
    module = hlo_view.read(stablehlo)
    graph, main = Graph(chip_of(target), module.partitions), module.functions["main"]
    [body] = main.regions
    arguments = [graph.add("stored", value.array) for value in body.arguments]
    results = _arrays(_Reader(module, programs, graph, target).block(body, arguments, 1))
    # A sharding is a string with braces of its own.
    attributes = re.findall(r"\{.*?\}", re.sub(r'".*?"', "", main.attribute("arg_attrs")))
    updated = {
        int(result): position
        for position, text in enumerate(attributes)
        for result in re.findall(r"tf\.aliasing_output = (\d+)", text)
    }
    return program.summed(name, target, graph, arguments, results, updated)


def _arrays(values: Sequence[NodeTree]) -> list[Node]:
    return [node for item in values for node in ([item] if isinstance(item, Node) else _arrays(item))]


class _Reader:
    def __init__(
        self, module: hlo_view.Module, programs: Mapping[str, Program], graph: Graph, target: Target
    ) -> None:
        self.module, self.programs, self.graph, self.target = module, programs, graph, target
        self.kernels: program.Kernels = {}

    def block(self, block: Block, arguments: Sequence[NodeTree], runs: float) -> list[NodeTree]:
        return self._within(block, dict(zip((value.id for value in block.arguments), arguments)), runs)

    def _within(self, block: Block, env: dict[Hashable, NodeTree], runs: float) -> list[NodeTree]:
        *body, last = block.operations
        for op in body:
            env.update(zip((value.id for value in op.results), self._operation(op, env, runs)))
        return [env[value.id] for value in last.operands]

    def _operation(self, op: Operation, env: dict[Hashable, NodeTree], runs: float) -> Sequence[NodeTree]:
        values, graph = [env[value.id] for value in op.operands], self.graph
        if op.name == "call":
            callee = op.attribute("callee").lstrip("@").strip('"')
            if callee in self.programs:
                ours = self.programs[callee]
                written = [] if ours.rewrites else ours.calls
                return program.add(graph, ours, self.target, _arrays(values), runs, self.kernels, written)
            return self.block(self.module.functions[callee].regions[0], values, runs)
        if op.name == "tuple":
            return [values]
        if op.name == "get_tuple_element":
            [whole] = values
            return [whole if isinstance(whole, Node) else whole[int(op.attribute("index").partition(":")[0])]]
        if op.name == "optimization_barrier":
            return [
                graph.add("stored", v.array, [n]) if isinstance(n, Node) else n
                for v, n in zip(op.results, values)
            ]
        if op.name in ("while", "case", "if"):
            return self._control(op, values, env, runs)
        if op.name == "custom_call":
            called = op.attribute("call_target_name").strip('"')
            if called == "Sharding" or called.startswith("SPMD"):
                return values
            graph.assume(
                f"The custom call {called} is taken only to read its operands and write its results."
            )
        name = _NAMES.get(op.name, op.name)
        sources, arrays = [value.array for value in op.operands], [value.array for value in op.results]
        kind = program.kind_of(name, sources, arrays[0], graph.chip) if arrays else "view"
        if name == "constant":
            kind = "spread"
        if kind == "product":
            return [products.add_sized(graph, *self._product(op), arrays[0], _arrays(values), runs)]
        demand = program.demand_of(name, kind, sources, arrays, graph)
        return [
            graph.add(kind, array, _arrays(values), demand if not n else None, runs)
            for n, array in enumerate(arrays)
        ]

    def _control(
        self, op: Operation, values: list[NodeTree], env: dict[Hashable, NodeTree], runs: float
    ) -> list[NodeTree]:
        ends: list[NodeTree] = []
        if op.name == "while":
            test, body = op.regions
            constants = [inner.attribute("value") for inner in test.operations if inner.name == "constant"]
            limits = [int(match[1]) for text in constants if (match := re.match(r"dense<(\d+)>", text))]
            trips = limits[0] if len(limits) == 1 else 1
            self.graph.assume(f"A while loop of the graph is taken to run {trips} time{'s' * (trips != 1)}.")
            ends = self._within(
                body, {**env, **dict(zip((v.id for v in body.arguments), values))}, runs * trips
            )
        else:
            self.graph.assume("Data decides a branch of the graph: each side is taken to run equally often.")
            for branch in op.regions:
                ends += self._within(branch, dict(env), runs / len(op.regions))
        return [self.graph.add("stored", value.array, _arrays([*values, *ends])) for value in op.results]

    def _product(self, op: Operation) -> tuple[tuple[int, int, int, int], Product]:
        left, right, result = (value.array for value in (*op.operands[:2], *op.results))
        kind = operations.product_kind([left.dtype, right.dtype], op.attribute("precision_config"))
        if op.name == "convolution":
            # The right operand's layout is printed as in [b, f, 0, 1]x[o, i, 0, 1]->[b, f, 0, 1].
            layout = re.findall(r"\[(.*?)\]", op.attribute("dimension_numbers"))[1].split(", ")
            batch, n = 1, right.shape[layout.index("o")]
            k = right.size // max(n, 1)
        else:
            numbers = dict(re.findall(r"(\w+)_dimensions = \[(.*?)\]", op.attribute("dot_dimension_numbers")))
            summed = numbers.get("lhs_contracting", "") if op.name == "dot_general" else "-1"
            k, batch = (
                math.prod(left.shape[int(axis)] for axis in re.findall(r"-?\d+", axes))
                for axes in (summed, numbers.get("lhs_batching", ""))
            )
            n = right.size // max(batch * k, 1)
        return (batch, result.size // max(batch * n, 1), k, n), kind

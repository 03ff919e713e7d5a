"""The grid's own operations, hints to the compiler, and printing."""

from typing import Any

from torch_pallas._private.jaxprs import Equation
from torch_pallas.backends.gpu.codegen import arrays, tiles
from torch_pallas.backends.gpu.codegen.arrays import Array
from torch_pallas.backends.gpu.codegen.unit import Rule, unit
from torch_pallas.backends.gpu.ttir import ops

_KEEPING = (
    "copy",
    "device_put",
    "stage",
    "stop_gradient",
    "name",
    "pvary",
    "mesh_cast",
    "reshard",
    "sharding_constraint",
    "optimization_barrier",
)
_IDLE = ("delay", "trace_start", "trace_stop", "trace_value", "free_ref")


def _same(eqn: Equation, *args: Any) -> Any:
    return list(args) if eqn.primitive.multiple_results else args[0]


def _hint(attribute: str) -> Rule:
    def rule(eqn: Equation, x: Array) -> Array:
        op = None if x.tensor is None else x.tensor.op
        numbers = [n for n, size in zip(eqn.params["values"], x.shape or (2,)) if size > 1]
        # The hint goes on the operation that makes the value, as in Triton's own language.
        if (
            op
            and op.name in ("arith.muli", "arith.addi", "tt.load")
            and len(numbers) == max(len(op.results[0].shape), 1)
        ):
            hint = f"{attribute} = dense<{numbers}> : tensor<{len(numbers)}xi32>"
            op.attrs = {
                **op.attrs,
                "hints": (*(h for h in op.attrs.get("hints", ()) if attribute not in h), hint),
            }
        return x

    return rule


def _barrier(eqn: Equation) -> list[Array]:
    ops.append(ops.Op("gpu.barrier"))
    return []


def _print(eqn: Equation, *args: Array) -> list[Array]:
    if "fmt" not in eqn.params or not all(tiles.fits(arg.shape) for arg in args):
        raise unit().refusal(
            "it prints through the host, or prints a large value", "Use pl.debug_print on a slice."
        )
    values = [arg.full_tensor for arg in args]
    ops.append(ops.Op("tt.print", values, attrs={"prefix": f" {eqn.params['fmt']} "}))
    return []


def _grid_number(eqn: Equation) -> Array:
    return arrays.held(
        (), (unit().ids if eqn.primitive.name == "program_id" else unit().sizes)[eqn.params["axis"]]
    )


def _platform(eqn: Equation) -> Array:
    """Any index will do, since the branch is chosen by its platform's name."""
    return arrays.literal(0, eqn.outvars[0].aval)


_GROUPS: dict[tuple[str, ...], Rule] = {
    _KEEPING: _same,
    _IDLE: lambda eqn, *args: [],
    ("debug_barrier", "debug_barrier_p"): _barrier,
    ("debug_print", "debug_callback"): _print,
    ("program_id", "num_programs"): _grid_number,
    ("platform_index",): _platform,
    ("multiple_of",): _hint("tt.divisibility"),
    ("max_contiguous",): _hint("tt.contiguity"),
}
RULES = {name: rule for names, rule in _GROUPS.items() for name in names}

"""The grid's own operations, hints to the compiler, and printing."""

from typing import Any

from torch_pallas._private import debugging
from torch_pallas._private.types import Equation
from torch_pallas.backends.gpu.codegen import arrays, tiles
from torch_pallas.backends.gpu.codegen.arrays import Array
from torch_pallas.backends.gpu.codegen.unit import Emitter, unit
from torch_pallas.backends.gpu.ttir import arith, ops, tensors

_KEEPING = (
    *("copy", "device_put", "stage", "stop_gradient", "name", "optimization_barrier"),
    *("pvary", "mesh_cast", "reshard", "sharding_constraint"),
    *("remove_memory_space", "with_memory_space_constraint"),
)
_IDLE = (
    *("delay", "add_dependency", "request_p_state", "free_ref"),
    *("trace_start", "trace_stop", "trace_value"),
)
_HINTED = ("arith.muli", "arith.addi", "tt.load")


def _same(eqn: Equation, *args: Any) -> Any:
    return list(args) if eqn.primitive.multiple_results else args[0]


def _hint(attribute: str) -> Emitter:
    def rule(eqn: Equation, x: Array) -> Array:
        op = None if x.tensor is None else x.tensor.op
        numbers = [n for n, size in zip(eqn.params["values"], x.shape or (2,)) if size > 1]
        # The hint goes on the operation that makes the value, as in Triton's own language.
        if op is None or op.name not in _HINTED or len(numbers) != max(len(op.results[0].shape), 1):
            return x
        others = [hint for hint in op.attrs.get("hints", ()) if attribute not in hint]
        hint = f"{attribute} = dense<{numbers}> : tensor<{len(numbers)}xi32>"
        op.attrs = {**op.attrs, "hints": (*others, hint)}
        return arrays.in_registers(x.shape, op.results[0])  # Its formula would make it again with no hint.

    return rule


def _barrier(eqn: Equation) -> list[Array]:
    ops.append(ops.Op("gpu.barrier"))
    return []


def _print(eqn: Equation, *args: Array) -> list[Array]:
    if "fmt" not in eqn.params or not all(tiles.fits(arg.shape) for arg in args):
        raise unit().refusal(
            "it prints through the host, or prints a large value", "Use pl.debug_print on a slice."
        )
    fields = debugging.decode_print(eqn)
    # A card prints the prefix before each element. The simulator puts each value in its place.
    prefix = " ".join(filter(None, (field.text.strip() for field in fields)))
    attrs = {"prefix": f" {prefix} ", "fields": tuple(fields), "shapes": tuple(arg.shape for arg in args)}
    ops.append(ops.Op("tt.print", [arg.full_tensor for arg in args], attrs=attrs))
    return []


def _check(eqn: Equation, *args: Array) -> list[Array]:
    if debugging.is_active_check(eqn):
        fails, message = debugging.decode_check(eqn, args)
        holds = arith.compare("eq", fails.scalar, tensors.constant(False, ops.BOOL))
        ops.append(ops.Op("tt.assert", [holds], attrs={"message": message}))
    return []


def _grid_number(eqn: Equation) -> Array:
    return arrays.in_registers(
        (), (unit().ids if eqn.primitive.name == "program_id" else unit().sizes)[eqn.params["axis"]]
    )


def _platform(eqn: Equation) -> Array:
    """Any index will do, since the branch is chosen by its platform's name."""
    return arrays.literal(0, eqn.outvars[0].aval)


_GROUPS: dict[tuple[str, ...], Emitter] = {
    _KEEPING: _same,
    _IDLE: lambda eqn, *args: [],
    ("debug_barrier", "debug_barrier_p"): _barrier,
    ("debug_print", "debug_callback"): _print,
    ("program_id", "num_programs"): _grid_number,
    ("platform_index",): _platform,
    ("check",): _check,
    ("multiple_of",): _hint("tt.divisibility"),
    ("max_contiguous",): _hint("tt.contiguity"),
}
RULES = {name: rule for names, rule in _GROUPS.items() for name in names}

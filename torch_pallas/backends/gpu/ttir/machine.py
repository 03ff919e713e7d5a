"""Run a kernel's Triton IR with NumPy, one program at a time, in shuffled order."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from torch_pallas._private import debugging
from torch_pallas.backends.gpu.ttir.memory import Buffer, Clock
from torch_pallas.backends.gpu.ttir.ops import Block, Op, Value, walk
from torch_pallas.backends.gpu.ttir.passes import CHECK
from torch_pallas.backends.gpu.ttir.semantics import function_of
from torch_pallas.errors import KernelError, KernelWarning

_ACCESSES = {
    "tt.load": Buffer.load,
    "tt.store": Buffer.store,
    "tt.atomic_rmw": Buffer.update,
    "tt.atomic_cas": Buffer.compare_and_swap,
}


def run(body: Block, programs: int, arguments: Sequence[tuple[str, np.ndarray]], seed: int = 0) -> None:
    """`arguments` holds a name and a flat array for each pointer. The arrays are changed in place."""
    machine = _Machine(body, arguments)
    start, origin = machine.block(body), [np.zeros((), np.int64)] * len(arguments)
    with np.errstate(all="ignore"):
        for program in np.random.default_rng(seed).permutation(programs):
            machine.program = np.asarray(program, np.int32)
            machine.clock.start_program()
            start(origin)


class _Machine:
    """Turns blocks into Python functions from their arguments to what they yield."""

    def __init__(self, body: Block, arguments: Sequence[tuple[str, np.ndarray]]) -> None:
        self.program, self.clock = np.zeros((), np.int32), Clock()
        self._values: dict[Value, Any] = {}
        ops = list(walk(body))
        written = {op.operands[0].argument for op in ops if op.name == "tt.store"}
        # Programs that use the result of an atomic may be taking turns through a lock or a counter.
        used = {value for op in ops for value in op.operands + [y for r in op.regions for y in r.yields]}
        locks = any(op.name.startswith("tt.atomic") and op.results[0] in used for op in ops)
        self._buffers = [
            Buffer(name, data, self.clock, watched=position in written and not locks)
            for position, (name, data) in enumerate(arguments)
        ]

    def block(self, block: Block) -> Callable[[Sequence[Any]], list[Any]]:
        values = self._values
        steps = [(self._operation(op), op.operands, op.results, bool(op.regions)) for op in block.ops]

        def run_block(args: Sequence[Any]) -> list[Any]:
            values.update(zip(block.args, args))
            for function, operands, results, several in steps:
                computed = function(*[values[operand] for operand in operands])
                if several:
                    values.update(zip(results, computed))
                elif results:
                    values[results[0]] = computed
            return [values[value] for value in block.yields]

        return run_block

    def _operation(self, op: Op) -> Callable[..., Any]:
        if op.name in _ACCESSES:
            access, buffer = _ACCESSES[op.name], self._buffers[op.operands[0].argument or 0]
            return lambda *args: access(buffer, op, *args)  # type: ignore[operator]
        regions = [self.block(region) for region in op.regions]
        special: dict[str, Callable[..., Any]] = {
            "scf.for": lambda *args: _for(regions[0], *args),
            "scf.while": lambda *carried: _while(regions[0], regions[1], carried),
            "scf.if": lambda condition: regions[0 if condition else 1](()),
            "gpu.barrier": self._barrier,
            "tt.get_program_id": lambda: self.program,
            "tt.print": lambda *args: print(f"pid ({self.program}, 0, 0) {_printed(op, args)}"),
            "tt.assert": lambda holds: _assert(op, holds, self.program),
            CHECK: lambda *args: _check(op, *args),
        }
        return special.get(op.name) or function_of(op)

    def _barrier(self) -> None:
        self.clock.now += 1


def _for(body: Callable[..., list[Any]], start: Any, stop: Any, step: Any, *args: Any) -> Sequence[Any]:
    carried: Sequence[Any] = args
    for counter in range(int(start), int(stop), int(step)):
        carried = body([np.asarray(counter, start.dtype), *carried])
    return carried


def _while(test: Callable[..., list[Any]], body: Callable[..., list[Any]], carried: Any) -> Sequence[Any]:
    while True:
        condition, *carried = test(carried)
        if not condition:
            return carried
        carried = body(carried)


def _printed(op: Op, args: Sequence[np.ndarray]) -> str:
    """Each tensor is padded to powers of two, and lacks its array's sides of 1."""
    pairs = zip(args, op.attrs["shapes"])
    arrays = [np.asarray(x)[tuple(slice(n) for n in shape if n > 1)].reshape(shape) for x, shape in pairs]
    return debugging.formatted(op.attrs["fields"], arrays)


def _assert(op: Op, holds: np.ndarray, program: np.ndarray) -> None:
    if not holds:
        raise KernelError(f"A check failed in program {program}: {op.attrs['message']}", location=op.location)


def _check(op: Op, outside: np.ndarray, index: np.ndarray) -> None:
    if outside.any():
        error = KernelError(
            f"An access to {op.attrs['ref']} is out of bounds: it reaches index {index[outside].flat[0]} "
            f"of dimension {op.attrs['dimension']}, which has size {op.attrs['size']}.",
            location=op.location,
            remedy="Keep the index inside the ref, or mask the access.",
        )
        if not op.attrs["warns"]:
            raise error
        warnings.warn(f"{error}\n  It is moved into range.", KernelWarning, stacklevel=1)

"""The functions of a kernel's module.

    entry(threads, workspace, *pointers)    checks the blocks, and has each of torch's threads call `worker`
    worker(job)                             takes a part of the workspace, and flushes denormals as XLA does
    steps(job, workspace)                   takes runs of tasks from a shared counter until none is left

A task's results do not depend on which thread runs it, or on how many there are.
"""

import contextlib
import enum
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch_pallas.backends.cpu.codegen import grid
from torch_pallas.backends.cpu.codegen import instructions as ir
from torch_pallas.backends.cpu.codegen.arrays import Stored
from torch_pallas.backends.cpu.codegen.grid import Loops
from torch_pallas.backends.cpu.codegen.instructions import Function, Reg
from torch_pallas.backends.cpu.codegen.workspace import ALIGNMENT, Buffer
from torch_pallas.backends.cpu.jit import ENTRY
from torch_pallas.backends.cpu.processor import Processor
from torch_pallas.backends.host.launches import Argument
from torch_pallas.ir.record import Call

_ON_STACK = 2**15  # bytes of workspace, below which allocating it would show in the time of a small call
_RUNS = 16  # of tasks for each thread, so that one that is held up leaves its share to the others
_ATTRIBUTES = (
    'nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512" "denormal-fp-math"="preserve-sign"'
)


class _Job(enum.IntEnum):
    """The words that the threads share. Those that change have a cache line of their own."""

    NEXT_TASK, NEXT_THREAD, TASKS, RUN, THREADS, WORKSPACE, POINTERS = 0, 1, 8, 9, 10, 11, 12


@dataclass(frozen=True)
class Source:
    """The inputs of code generation. The two `plain` calls use only operations that the generator supports."""

    call: Call
    plain: Call
    loops: Loops
    arguments: Sequence[Argument]  # the operands and then the results
    of_refs: Sequence[int]  # which of those each ref of the call is
    fresh: Sequence[int]  # the outputs that start with no operand's contents
    plain_as_written: Call  # whose grid an error speaks of
    checked: Sequence[int]  # its refs whose blocks data places


def write(source: Source, processor: Processor) -> tuple[str, int]:
    """Return the module, and the bytes of workspace that the caller must pass for each thread."""
    module = _Module(source, processor)
    size = module.steps()
    module.worker(size)
    module.entry()
    return "\n".join([*module.declarations, *module.functions]), size * (size > _ON_STACK)


def _word(slot: int) -> Reg:
    return ir.emit(f"getelementptr i64, ptr %job, i64 {slot}", "ptr")


def _read(slot: int, scalar: str = "i64") -> Reg:
    return ir.emit(f"load {scalar}, {_word(slot)}", scalar)


def _take(slot: int, count: Reg) -> Reg:
    return ir.emit(f"atomicrmw add {_word(slot)}, {count} monotonic", "i64", pure=False)


class _Module:
    def __init__(self, source: Source, processor: Processor) -> None:
        self.source, self.processor = source, processor
        self.declarations: dict[str, None] = {}
        self.functions: list[str] = []

    @contextlib.contextmanager
    def _define(self, signature: str, last: str = "ret void") -> Iterator[Function]:
        with ir.writing(Function(self.processor, self.declarations)) as function:
            yield function
        self.functions.append(
            "\n".join(
                [f"define {signature} {_ATTRIBUTES} {{", *function.prologue, *function.lines, last, "}"]
            )
        )

    def _arrays(self, pointers: Sequence[Reg]) -> list[Stored]:
        return [Stored(Buffer(p.name), a.shape, a.dtype) for p, a in zip(pointers, self.source.arguments)]

    def _lay_out(self, function: Function) -> int:
        offsets = function.workspace.offsets()
        function.prologue += [
            f"{b.pointer} = getelementptr i8, ptr %workspace, i64 {at}" for b, at in offsets.items()
        ]
        return max((at + buffer.size for buffer, at in offsets.items()), default=0)

    def steps(self) -> int:
        source = self.source
        with self._define("internal void @steps(ptr %job, ptr noalias %workspace) noinline") as function:
            given = self._arrays([_read(_Job.POINTERS + n, "ptr") for n in range(len(source.arguments))])
            sizes, whole = grid.sizes_of(source.call, given), [given[n] for n in source.of_refs]
            tasks = grid.Tasks(source.call, source.plain, source.loops, sizes, whole, source.fresh)
            count, run, first = _read(_Job.TASKS), _read(_Job.RUN), ir.Variable(ir.constant(0, "i64"))

            def take() -> Reg:
                first.set(_take(_Job.NEXT_TASK, run))
                return first.get() < count

            with (
                ir.repeat_while(take),
                ir.counting(ir.intrinsic("smin", first.get() + run, count), first.get()) as task,
            ):
                tasks.run(task)
            return self._lay_out(function)

    def worker(self, size: int) -> None:
        unused = "ptr %thread, ptr %bound, " * self.processor.is_apple
        with self._define(f"internal void @worker({unused}ptr %job)") as function:
            own = _take(_Job.NEXT_THREAD, ir.constant(1, "i64"))
            with ir.when(own < _read(_Job.THREADS)), _flushing_denormals():
                if size > _ON_STACK:
                    ir.line(f"%workspace = getelementptr i8, {_read(_Job.WORKSPACE, 'ptr')}, {own * size}")
                else:
                    function.prologue.append(f"%workspace = alloca [{size} x i8], align {ALIGNMENT}")
                ir.line("call void @steps(ptr %job, ptr %workspace)")
                ir.line("fence seq_cst")  # for the stores that bypass the cache

    def entry(self) -> None:
        source, threads, shared = self.source, Reg("%threads", "i64"), Reg("%shared", "ptr")
        pointers = [Reg(f"%argument{n}", "ptr") for n in range(len(source.arguments))]
        with self._define(
            f"i64 @{ENTRY}({', '.join(map(str, [threads, shared, *pointers]))})", "ret i64 0"
        ) as function:
            given, written = self._arrays(pointers), source.plain_as_written
            if source.checked:
                tables = given[written.dynamic_sizes :][: len(written.prefetch)]
                grid.check_blocks(written, source.checked, grid.sizes_of(written, given), tables)
            sizes = grid.sizes_of(source.call, given)
            tasks = grid.product([sizes[axis] for axis in source.loops.parallel]).reg
            zero = ir.constant(0, "i64")
            words = {_Job.NEXT_TASK: zero, _Job.NEXT_THREAD: zero, _Job.TASKS: tasks, _Job.WORKSPACE: shared}
            words[_Job.RUN] = ir.binary("udiv", tasks, threads * _RUNS) + ir.with_bits(
                tasks < threads * _RUNS, 64
            )
            words[_Job.THREADS] = ir.intrinsic("smin", threads, tasks)
            for slot, value in (*words.items(), *enumerate(pointers, _Job.POINTERS)):
                ir.line(f"store {value}, {_word(slot)}")
            self._start_workers(threads, words[_Job.THREADS] > 1)
            function.prologue.append(
                f"%job = alloca [{_Job.POINTERS + len(pointers)} x i64], align {ALIGNMENT}"
            )
            function.prologue.append(
                f"%workspace = alloca [{self._lay_out(function)} x i8], align {ALIGNMENT}"
            )
            function.prologue.insert(0, function.prologue.pop())

    def _start_workers(self, threads: Reg, is_shared: Reg) -> None:
        """Always ask for the whole team: OpenMP ends the threads that a smaller one leaves out."""
        name, is_apple = self.processor.fork, self.processor.is_apple
        with ir.when(is_shared):
            if is_apple:
                self.declarations[f"declare void @{name}(ptr, i32, ptr, ...)"] = None
                self.declarations['@place = private constant [7 x i8] c";;;0;;\\00"'] = None
                self.declarations[
                    "@site = private global {i32, i32, i32, i32, ptr} {i32 0, i32 2, i32 0, i32 6, ptr @place}"
                ] = None
                ir.line(f"call void (ptr, i32, ptr, ...) @{name}(ptr @site, i32 1, ptr @worker, ptr %job)")
            else:
                ir.call(
                    name,
                    [Reg("@worker", "ptr"), Reg("%job", "ptr"), ir.with_bits(threads, 32), Reg("0", "i32")],
                    "void",
                )
        with ir.when(~is_shared):
            ir.line(f"call void @worker({'ptr null, ptr null, ' * is_apple}ptr %job)")


@contextlib.contextmanager
def _flushing_denormals() -> Iterator[None]:
    if ir.function().processor.is_arm:
        old = ir.call("llvm.aarch64.get.fpcr", [], "i64", pure=False)
        ir.call("llvm.aarch64.set.fpcr", [old | 1 << 24], "void")
        yield
        ir.call("llvm.aarch64.set.fpcr", [old], "void")
        return
    saved, flushing = ir.Variable(ir.constant(0, "i32")), ir.Variable(ir.constant(0, "i32"))
    ir.call("llvm.x86.sse.stmxcsr", [saved.slot], "void")
    flushing.set(saved.get() | 0x8040)
    ir.call("llvm.x86.sse.ldmxcsr", [flushing.slot], "void")
    yield
    ir.call("llvm.x86.sse.ldmxcsr", [saved.slot], "void")

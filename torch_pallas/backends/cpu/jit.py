"""Compile a module with llvmlite, keep its machine code on disk, and load that into the process."""

import ctypes
import functools
import itertools
from typing import Any

from llvmlite import binding as llvm

from torch_pallas._private import llvm_passes, torch_state
from torch_pallas.backends.cpu.processor import Processor
from torch_pallas.caches import disk

ENTRY = "entry"
_LIBRARIES = itertools.count()


@functools.cache
def _machine(processor: Processor) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(processor.triple)
    return target.create_target_machine(
        processor.name, processor.features, opt=2, reloc="pic", codemodel="small"
    )


def _optimized(text: str, processor: Processor) -> Any:
    machine, module = _machine(processor), llvm.parse_assembly(text, llvm.create_context())
    module.triple, module.data_layout = processor.triple, str(machine.target_data)
    module.verify()
    # The loops are vectorized and unrolled as they are written, so LLVM need only tidy up.
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    builder = llvm.create_pass_builder(machine, options)
    llvm_passes.optimize(module, builder)
    return module


def assembly(text: str, processor: Processor) -> str:
    return str(_machine(processor).emit_assembly(_optimized(text, processor)))


def machine_code(text: str, processor: Processor) -> bytes:
    key = f"{processor} {text}"
    code = disk.read(key)
    if code is None:
        code = _machine(processor).emit_object(_optimized(text, processor))
        disk.write(key, code)
    return code


@functools.cache
def _jit(processor: Processor) -> Any:
    return llvm.create_lljit_compiler(_machine(processor), use_jit_link=True, suppress_errors=False)


def load(text: str, processor: Processor, pointers: int) -> Any:
    """Return the module's entry. Its code stays loaded for as long as the function lives."""
    fork = processor.fork
    library = llvm.JITLibraryBuilder().add_object_img(machine_code(text, processor)).add_current_process()
    library = library.import_symbol(fork, torch_state.address_of(fork)).export_symbol(ENTRY)
    linked = library.link(_jit(processor), f"kernel{next(_LIBRARIES)}")
    entry = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, *[ctypes.c_void_p] * (1 + pointers))(
        linked[ENTRY]
    )
    entry.library = linked  # type: ignore[attr-defined]
    return entry

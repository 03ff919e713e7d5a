"""Run LLVM's passes through llvmlite."""

from typing import Any

from llvmlite.binding.newpassmanagers import NewPassManager


def optimize(module: Any, builder: Any) -> None:
    """llvmlite never frees a pass manager, which holds about 60 KB, because another base class hides this method."""
    passes = builder.getModulePassManager()
    passes.run(module, builder)
    NewPassManager._dispose(passes)
    passes.detach()

"""Run LLVM's passes through llvmlite."""

from typing import Any

from llvmlite.binding.newpassmanagers import NewPassManager


def optimize(module: Any, builder: Any) -> None:
    """Run the passes and free their manager. llvmlite would leak its 60 KB, as a base class hides `_dispose`."""
    passes = builder.getModulePassManager()
    passes.run(module, builder)
    NewPassManager._dispose(passes)
    passes.detach()

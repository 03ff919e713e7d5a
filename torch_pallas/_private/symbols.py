"""torch's symbolic sizes, and what the graph that is being traced may assume of them."""

from typing import TypeAlias

import torch
from torch._guards import CompileContext

Size: TypeAlias = int | torch.SymInt
Shapes = list[tuple[Size, ...]]

# Stands for a size that data decides, where the kernel must be traced at some size.
_EXAMPLE = 128


def name_of(size: int | torch.SymInt) -> str | None:
    """Return a name that equal symbolic sizes share, or None for a size that is fixed."""
    return None if not isinstance(size, torch.SymInt) or size.node.expr.is_number else str(size.node.expr)


def hint_of(size: int | torch.SymInt) -> int:
    """Return the value that a size has in the example, with no guard on it."""
    if not isinstance(size, torch.SymInt):
        return int(size)
    node = size.node
    if node.hint is not None:
        return int(node.hint)
    hints = {symbol: node.shape_env.size_hint(symbol, allow_none=True) for symbol in node.expr.free_symbols}
    return int(node.expr.subs({symbol: _EXAMPLE if hint is None else hint for symbol, hint in hints.items()}))


def must_vary(size: torch.SymInt) -> bool:
    """Whether data decides the size, or the user has marked it as dynamic."""
    node = size.node
    marked = [
        own
        for tracked in node.shape_env.tracked_fakes or ()
        for own, rule in zip(
            getattr(tracked.fake, "shape", ()), getattr(tracked.symbolic_context, "constraint_sizes", ())
        )
        if rule is not None and not rule.warn_only and isinstance(own, torch.SymInt)
    ]
    return node.hint is None or any(own.node.expr.free_symbols & node.expr.free_symbols for own in marked)


def has_compilations_to_spare() -> bool:
    """Whether `torch.compile` is tracing, and has used less than half of its recompile limit here."""
    current = CompileContext.current_compile_id()
    if current is None or torch.compiler.is_exporting():
        return False
    return bool((current.frame_compile_id or 0) < torch._dynamo.config.recompile_limit // 2)

"""Detect a fork. The child has XLA's thread pools without their threads, and would hang."""

from torch_pallas import environment
from torch_pallas._private import offline
from torch_pallas.bridge.keys.signature import caller
from torch_pallas.errors import KernelError

_has_lost_threads = False


def _note_fork() -> None:
    global _has_lost_threads
    _has_lost_threads = offline.has_jax_started()


environment.after_fork(_note_fork)


def check_xla_can_run(name: str, doing: str) -> None:
    """Raise in a forked child. Even tracing and lowering run small XLA computations on the CPU."""
    if _has_lost_threads:
        raise KernelError(
            f"{name} cannot {doing} here, where it would hang: this process was forked after JAX had started.",
            location=caller(),
            remedy='Start workers with "spawn", as in DataLoader(..., multiprocessing_context="spawn").',
        )

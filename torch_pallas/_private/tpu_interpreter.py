"""Run JAX's TPU interpreter, whose state is global, and capture the races that it prints and its deadlocks."""

import contextlib
import dataclasses
import importlib
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax._src import dispatch, source_info_util
from jax.experimental.pallas import tpu as pltpu

from torch_pallas._private import patches

DEADLOCK = "DEADLOCK DETECTED"
_PACKAGE = patches.INTERPRETER_PRINT.owner
_LOCK = threading.RLock()


def parameters(cores: int, detect_races: bool) -> Any:
    fields = {field.name for field in dataclasses.fields(pltpu.InterpretParams)}
    options = {
        "uninitialized_memory": "nan",
        "detect_races": detect_races,
        "dma_execution_mode": "eager",  # or a copy that nothing waits for would never be seen
        "num_cores_or_threads" if "num_cores_or_threads" in fields else "num_cores_per_device": cores,
    }
    return pltpu.InterpretParams(**options, **({"on_race": "raise"} if "on_race" in fields else {}))


@contextlib.contextmanager
def running(cooperating: bool) -> Iterator[list[str]]:
    """Own the interpreter, and yield the list of what it reports. It is usable again after any error.

    `cooperating` says whether a core may signal another one.
    """
    importlib.import_module(_PACKAGE)
    modules: list[Any] = [module for name, module in list(sys.modules.items()) if name.startswith(_PACKAGE)]
    memory = next(module._get_shared_memory for module in modules if hasattr(module, "_get_shared_memory"))
    reports: list[str] = []
    with (
        _LOCK,
        patches.CALLBACK_LOG.wrapped(lambda _: True),
        patches.SEMAPHORE_WAIT.wrapped(
            lambda wait: _giving_up(wait, memory if cooperating else None, reports)
        ),
        patches.GRID_BARRIER.wrapped(lambda barrier: _counting(barrier, memory)),
        contextlib.ExitStack() as prints,
    ):
        pltpu.reset_tpu_interpret_mode_state()  # the user's own `interpret=` call leaves its state if it fails
        for module in modules:
            setattr(
                module,
                patches.INTERPRETER_PRINT.name,
                lambda *parts: reports.append(" ".join(map(str, parts))),
            )
            prints.callback(delattr, module, patches.INTERPRETER_PRINT.name)
        try:
            yield reports
        except BaseException:
            # A failed callback leaves a token that would fail every later ordered effect.
            with contextlib.suppress(RuntimeError, ValueError):  # the failure that is being raised, again
                jax.effects_barrier()
            dispatch.runtime_tokens.clear()
            pltpu.reset_tpu_interpret_mode_state()
            raise


def _passes(shared: Any) -> list[int]:
    """The devices that have entered the running kernel's grid, and once more those that have left it."""
    passes: list[int] = vars(shared).setdefault("torch_pallas_passes", [])
    return passes


def _counting(around_grid: Callable[..., Any], memory: Callable[[], Any]) -> Callable[..., Any]:
    def counted(*args: Any) -> Any:
        _passes(memory()).append(int(args[-1]))
        return around_grid(*args)

    return counted


def _giving_up(
    wait: Callable[..., None], memory: Callable[[], Any] | None, reports: list[str]
) -> Callable[..., None]:
    """Wrap `Semaphore.wait` so that it reports a deadlock and returns, once no core is left to signal."""
    waiting: dict[int, Callable[[], bool]] = {}
    lock = threading.Lock()

    def is_hopeless() -> bool:
        if memory is None:
            return True
        shared = memory()
        with lock:
            blocked = sum(not is_ready() for is_ready in waiting.values())
            passes = list(_passes(shared))
            # A device that has failed never leaves the grid, but waits to clean up.
            done = max(len(passes) - len(set(passes)), shared.clean_up_barrier.n_waiting)
            return bool(blocked + done * shared.num_cores_per_device >= shared.num_cores)

    def patient(semaphore: Any, value: int, core: int, **options: Any) -> None:
        is_ready = lambda: bool(semaphore.read(int(core)) >= value)
        with lock:
            waiting[int(core)] = is_ready
        while not is_ready() and not is_hopeless():
            time.sleep(0.001)
        with lock:
            del waiting[int(core)]
        if is_ready():
            wait(semaphore, value, core, **options)
            return
        source = getattr(options.get("logging_info"), "source_info", None)
        reports.append(f"{DEADLOCK} {source_info_util.summarize(source) if source else ''}")

    return patient

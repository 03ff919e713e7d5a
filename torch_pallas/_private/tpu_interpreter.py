"""Run JAX's TPU interpreter, whose state is global, and collect what it only prints."""

import contextlib
import dataclasses
import importlib
import logging
import sys
import threading
from collections.abc import Iterator
from typing import Any

import jax
from jax._src import dispatch
from jax.experimental.pallas import tpu as pltpu

_PACKAGE = "jax._src.pallas.mosaic.interpret"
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
def running() -> Iterator[list[str]]:
    """Own the interpreter, and yield the list of what it reports. It is usable again after any error."""
    importlib.import_module(_PACKAGE)
    modules: list[Any] = [module for name, module in list(sys.modules.items()) if name.startswith(_PACKAGE)]
    reports: list[str] = []
    callbacks = logging.getLogger("jax._src.callback")
    with _LOCK:
        silenced, callbacks.disabled = callbacks.disabled, True
        for module in modules:
            module.print = lambda *parts: reports.append(" ".join(map(str, parts)))
        try:
            yield reports
        except BaseException:
            # A failed callback leaves a token that would fail every later ordered effect.
            with contextlib.suppress(Exception):
                jax.effects_barrier()
            dispatch.runtime_tokens.clear()
            pltpu.reset_tpu_interpret_mode_state()
            raise
        finally:
            callbacks.disabled = silenced
            for module in modules:
                del module.print

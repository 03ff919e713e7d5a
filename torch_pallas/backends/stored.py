"""Keep what a runtime compiled in the disk cache."""

import logging
from collections.abc import Callable
from typing import TypeVar

from torch_pallas.backends.place import Job
from torch_pallas.caches import disk

logger = logging.getLogger(__name__)
T = TypeVar("T")


def stored(
    job: Job, build: Callable[[], tuple[T, Callable[[], bytes] | None]], revive: Callable[[bytes], T]
) -> T:
    """Return `revive` of the cached bytes, or else build, which also says how to get bytes to cache, if any."""
    key = job.cache_key() if disk.folder() else None
    data = disk.read(key) if key else None
    if data is not None:
        try:
            loaded = revive(data)
        except RuntimeError as error:
            logger.info("the cached %s does not load here: %s", job.program.name, error)
        else:
            logger.debug("loaded %s for %s from the disk cache", job.program.name, job.target)
            return loaded
    loaded, serialize = build()
    if key and serialize is not None:
        disk.write(key, serialize())
    return loaded

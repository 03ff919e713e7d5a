"""Compiled programs on disk, shared between processes. Any trouble with the disk is a miss.

A file is the SHA-256 of its key and content, then the content, so a truncated, damaged or misplaced
one is never used. Nothing in it is unpickled.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import logging
import os
import platform
import re
import tempfile
from pathlib import Path

logger = logging.getLogger(__name__)

DEFAULT_MEGABYTES = 1024
_PACKAGES = ("jax", "jaxlib", "libtpu", "llvmlite", "torch", "torch_xla", "triton")
# Trimming lists the folder, so it waits until this share of the limit has been written.
_TRIM_EVERY = 1 / 16
_OURS = re.compile(r"[0-9a-f]{64}\.bin|tp-\w+\.tmp")
_written_since_trim: int | None = None


def folder() -> Path | None:
    """Return where the cache lives, or None where it is turned off."""
    chosen = os.environ.get("TORCH_PALLAS_CACHE_DIR")
    if chosen == "" or _limit() <= 0:
        return None
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(chosen or os.path.join(home, "torch_pallas"))


def read(key: str) -> bytes | None:
    path = _path(key)
    if path is None:
        return None
    try:
        data = path.read_bytes()
    except OSError:
        return None
    digest, content = data[:32], data[32:]
    if digest != _digest(path, content):
        logger.info("ignoring the damaged cache file %s", path)
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return content


def write(key: str, content: bytes) -> None:
    global _written_since_trim
    path = _path(key)
    if path is None or len(content) > _limit():
        return
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        handle, temporary = tempfile.mkstemp(".tmp", "tp-", path.parent)
        try:
            with open(handle, "wb") as file:
                file.write(_digest(path, content) + content)
            os.replace(temporary, path)
        finally:
            Path(temporary).unlink(missing_ok=True)
        if _written_since_trim is None or _written_since_trim + len(content) > _limit() * _TRIM_EVERY:
            _trim(path.parent)
            _written_since_trim = 0
        else:
            _written_since_trim += len(content)
    except OSError as error:
        logger.info("cannot write to the cache in %s: %s", path.parent, error)


def clear() -> None:
    """Delete our own files, and nothing else that the folder holds."""
    directory = folder()
    for path in directory.iterdir() if directory and directory.is_dir() else ():
        if _OURS.fullmatch(path.name):
            path.unlink(missing_ok=True)


def _trim(directory: Path) -> None:
    """Delete the least recently used files, leaving room for what is written before the next trim."""
    entries = []
    for entry in os.scandir(directory):
        if _OURS.fullmatch(entry.name):
            with contextlib.suppress(OSError):
                entries.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
    room = _limit() * (1 - _TRIM_EVERY)
    for _, size, path in sorted(entries, reverse=True):
        room -= size
        if room < 0:
            Path(path).unlink(missing_ok=True)


def _limit() -> float:
    try:
        return float(os.environ.get("TORCH_PALLAS_CACHE_MB", DEFAULT_MEGABYTES)) * 2**20
    except ValueError:
        logger.warning("TORCH_PALLAS_CACHE_MB is not a number, so the disk cache is off")
        return 0


def _path(key: str) -> Path | None:
    directory = folder()
    flags = [os.environ.get(name, "") for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")]
    return directory and directory / f"{hashlib.sha256(f'{_stack()} {flags} {key}'.encode()).hexdigest()}.bin"


def _digest(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).digest()


@functools.cache
def _stack() -> str:
    """Everything besides the key that decides what gets compiled: our own code, the packages and the CPU."""
    parts = [platform.machine(), platform.python_version()]
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            parts.append(f"{package} {importlib.metadata.version(package)}")
    parts.append(_hash_of_sources(os.path.dirname(os.path.dirname(__file__))))
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as info:
        parts.append(next((line for line in info if line.startswith(("flags", "Features"))), ""))
    return " ".join(parts)


def _hash_of_sources(root: str) -> str:
    """Every process's first call waits for this, and pathlib would double its time."""
    digest = hashlib.sha256()
    for directory, folders, names in os.walk(root):
        folders[:] = sorted(set(folders) - {"__pycache__"})
        for name in sorted(name for name in names if name.endswith(".py")):
            # An editor's lock file is a link to nothing.
            with (
                contextlib.suppress(FileNotFoundError),
                open(f"{directory}/{name}", "rb", buffering=0) as source,
            ):
                digest.update(source.read())
    return digest.hexdigest()

"""The errors and warnings that the library raises, and the source lines that they point at."""

import linecache
import os
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Location:
    """A line of the user's code."""

    file: str
    line: int

    @property
    def source(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    @property
    def short(self) -> str:
        """Without the file's folder."""
        return f"{os.path.basename(self.file)}:{self.line}"

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class KernelError(Exception):
    """The kernel or the call is wrong. This is also the base class of the library's other errors.

    Attributes:
        summary: what went wrong.
        location: the line of your code, with `file`, `line` and `source`, or None.
        details: lines that are shown under the source line.
        remedy: what to do, or None.
    """

    def __init__(
        self,
        summary: str,
        *,
        location: Location | None = None,
        details: Sequence[str] = (),
        remedy: str | None = None,
    ) -> None:
        super().__init__(summary)
        self.summary = summary
        self.location = location
        self.details = tuple(details)
        self.remedy = remedy

    def __str__(self) -> str:
        lines = [self.summary]
        if self.location is not None:
            lines.append(f"  {self.location}  {self.location.source}".rstrip())
        lines.extend(f"    {detail}" for detail in self.details)
        if self.remedy:
            lines.append(f"  {self.remedy}")
        return "\n".join(lines)


class UnsupportedError(KernelError):
    """The kernel is correct, but the target cannot run it and no repair applies."""


class CompileError(UnsupportedError):
    """The target's compiler or Mosaic's layout passes refused the kernel, aborted or hung."""


class CompilerStoppedError(KernelError):
    """The compiler's process was killed, often for lack of memory, or could not start. The kernel may be fine."""


class GradientError(KernelError):
    """The kernel has no backward, or its backward is wrong."""


class MissingPackageError(KernelError):
    """libtpu, Triton, torch_xla or a JAX plugin is needed and is not installed."""


class KernelWarning(UserWarning):
    """Category of every warning that the library gives."""

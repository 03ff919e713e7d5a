"""Emulate accesses through a reshape, a bitcast or a stride of 0: load the plain window, and transform the value.

x.at[i].bitcast(int32)[2:4]     View(x[i]).bitcast(int32)[2:4]
"""

import itertools
from collections.abc import Sequence
from typing import Any

from torch_pallas._private import refs
from torch_pallas._private.types import Array, Ref
from torch_pallas.executor.memory.storage import Cell, Mode
from torch_pallas.executor.memory.views import View
from torch_pallas.ir.window import has_no_stride

MODE = Mode(for_cpu=False)


def split(ref: Ref, transforms: Sequence[Any] = ()) -> tuple[Ref, tuple[Any, ...]]:
    """Return the window up to the first reshape, bitcast or stride of 0, and the transforms from there on."""
    base, chain = refs.split_view(refs.view(ref, transforms))
    plain = tuple(itertools.takewhile(_is_plain, chain))
    return refs.view(base, plain), chain[len(plain) :]


def _is_plain(transform: Any) -> bool:
    return isinstance(transform, refs.Indexer) and not any(map(has_no_stride, transform.indices))


def on_value(access: refs.Access) -> Array:
    """Perform the load or store, and return the old contents, including those that the mask excludes."""
    window, rest = split(access.ref, access.transforms)
    cell = Cell(window[...])
    seen = View.of(cell, rest, MODE)
    old = seen.get()
    if access.value is not None:
        seen.put(access.value, access.mask)
        window[...] = cell.value
    return old

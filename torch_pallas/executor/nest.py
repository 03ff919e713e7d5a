"""Run the grid as nested loops. A block is loaded, and stored, in the outermost loop that moves it."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from torch_pallas._private import jaxprs
from torch_pallas.executor import blocks
from torch_pallas.executor.control import repeat
from torch_pallas.executor.indices import TRACED, Index
from torch_pallas.executor.machine import Machine
from torch_pallas.executor.memory.boxes import Box
from torch_pallas.executor.memory.storage import Cell, dense, reshaped
from torch_pallas.ir.analyses import aliases
from torch_pallas.ir.analysis import analyse
from torch_pallas.ir.effects import written_refs
from torch_pallas.ir.record import Call


class Nest:
    """The loop nest of one call. `arrays` has a cell for each operand, and aliased operands may share one."""

    def __init__(self, call: Call, machine: Machine, arrays: Sequence[Cell]) -> None:
        self.call, self.machine, self.arrays = call, machine, arrays
        self.scalars = [cell.value for cell in arrays[: len(call.prefetch)]]
        self.written = written_refs(call.jaxpr)
        shared = aliases.shared_pairs(call)
        self.twins = {
            source: result for source, result in shared.items() if aliases.is_one_ref(call, source, result)
        }
        self.racing = {ref for pair in shared.items() if pair[0] not in self.twins for ref in pair}
        used = jaxprs.used_by(call.jaxpr.eqns)
        self.levels = {ref: self._level(ref) for ref, var in enumerate(call.jaxpr.invars) if var in used}
        self.levels |= dict.fromkeys([*self.twins, *self.twins.values()], 0)
        self.padded = [ref for ref in self.written if ref < len(arrays) and self._needs_padding(ref)]

    def _needs_padding(self, ref: int) -> bool:
        operand = self.call.operands[ref]
        if blocks.padded_window(operand).shape == operand.shape or self.arrays.count(self.arrays[ref]) > 1:
            return False
        return blocks.rereads_padding(self.call, ref, range(self.levels[ref]))

    def run(self) -> None:
        mode = self.machine.mode
        windows = {self.arrays[ref]: blocks.padded_window(self.call.operands[ref]) for ref in self.padded}
        originals = {array: array.value for array in windows}
        for array, window in windows.items():
            array.value = mode.kept(dense(window.get(array.value, mode)))
        self._visit([], {})
        for array, window in windows.items():
            array.value = window.put(originals[array], array.value, None, mode)

    def _level(self, ref: int) -> int:
        """How many loops lie outside the place where the ref gets its block."""
        if ref in self.racing:
            return len(self.call.grid)
        return max(analyse(self.call).placements[ref].all_axes, default=-1) + 1

    def _visit(self, ids: Sequence[Index], outer: Mapping[int, Cell]) -> None:
        machine = dataclasses.replace(self.machine, ids=[*ids, *[0] * (len(self.call.grid) - len(ids))])
        here = sorted(
            ref for ref, level in self.levels.items() if level == len(ids) and ref not in self.twins
        )
        windows = {ref: self._window(ref, machine) for ref in here if ref < len(self.arrays)}
        cells = {**outer, **{ref: Cell(self._load(ref, windows.get(ref))) for ref in here}}
        cells |= {source: cells[result] for source, result in self.twins.items()}
        if len(ids) == len(self.call.grid):
            machine.run(self.call.jaxpr, [cells.get(ref) for ref in range(len(self.call.jaxpr.invars))])
        else:
            changing = (cells.get(ref) or self.arrays[ref] for ref in self.written)
            carried = [*dict.fromkeys(changing), *machine.hidden.values()]
            repeat(machine.sizes[len(ids)], carried, lambda n: self._visit([*ids, n], cells))
        changed = {cells[ref] for ref in self.written if ref in cells}
        # Where an input and its aliased output are both written, the interpreter keeps the input's values.
        for ref, window in reversed(windows.items()):
            if cells[ref] in changed:
                array, block = self.arrays[ref], reshaped(cells[ref].value, window.shape)
                array.value = window.put(array.value, block, None, machine.mode)

    def _window(self, ref: int, machine: Machine) -> Box:
        if ref < len(self.scalars):
            return Box.whole(self.scalars[ref].shape, TRACED)
        return blocks.window_of(self.call, ref, machine, self.scalars, ref in self.padded)

    def _load(self, ref: int, window: Box | None) -> Any:
        aval, mode = self.call.jaxpr.invars[ref].aval, self.machine.mode
        if window is None:
            return mode.kept(mode.blank(aval.shape, aval.dtype))
        block = reshaped(window.get(self.arrays[ref].value, mode), aval.shape)
        replaced = any(self.arrays[n] is self.arrays[ref] for n in self.written if n < len(self.arrays))
        if replaced and len(self.written) > 1 and analyse(self.call).usages[ref].reads_old.any():
            return mode.detached(block, self.arrays[ref])
        return block

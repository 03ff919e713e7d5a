"""Global and shared memory. An access that is misaligned or out of bounds fails, as on a card."""

import numpy as np
from gpu.ptx.threads import TYPES, types_of

_GAP, _STACK = 4096, 256  # bytes between arrays, and of local memory for each thread
_ATOMICS = {
    "add": np.add,
    "max": np.maximum,
    "min": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: np.where(old == expected, new, old),
}


class Space:
    def __init__(self, size):
        self.data, self.valid = np.full(size + _GAP, 0xFF, np.uint8), np.zeros(size + _GAP, bool)

    def places(self, addresses, size):
        places = addresses[..., None] + np.arange(size)
        assert not (addresses % size).any(), "a misaligned address"
        assert (places >= 0).all() and self.valid[places].all(), "an address out of bounds"
        return places

    def read(self, addresses, dtype, count=1):
        return self.data[self.places(addresses, count * dtype.itemsize)].view(dtype)

    def write(self, addresses, values):
        """`values` has a row for each address."""
        values = np.ascontiguousarray(values).view(np.uint8)
        self.data[self.places(addresses, values.shape[-1])] = values


class Memory:
    def __init__(self, listing, arrays, shared_bytes):
        self._arrays = [x.reshape(-1).view(np.uint8) for x in arrays]
        contents = [*self._arrays, *map(np.uint8, listing.tables.values())]
        # Pointers are aligned to 16 bytes and no more.
        self.pointers = 16 + np.cumsum([_GAP, *(-(-len(x) // _GAP) * _GAP + _GAP for x in contents)])
        stacks = self.pointers[-1] + _STACK * np.arange(listing.threads + 1)
        self.device, self.shared = Space(stacks[-1]), Space(_GAP + shared_bytes)
        self.device.valid[stacks[0] : stacks[-1]] = self.shared.valid[_GAP : _GAP + shared_bytes] = True
        for data, at in zip(contents, self.pointers):
            self.device.data[at : at + len(data)], self.device.valid[at : at + len(data)] = data, True
        self.symbols = dict(zip(listing.tables, self.pointers[len(arrays) :]))
        self.symbols |= {"global_smem": _GAP, "__local_depot0": stacks[:-1]}
        # For each kind of asynchronous work, its groups of functions that finish it. The last is still open.
        self._unfinished = {"cp": [[]], "wgmma": [[]]}

    def copy_back(self):
        for data, at in zip(self._arrays, self.pointers):
            if not np.array_equal(data, now := self.device.data[at : at + len(data)]):
                data[:] = now

    def space_of(self, instruction):
        return self.shared if any(m.startswith("shared") for m in instruction.modifiers) else self.device

    def defer(self, instruction, finish):
        self._unfinished[instruction.name][-1].append(finish)

    def commit_or_wait(self, instruction):
        groups = self._unfinished[instruction.name]
        if "wait_group" not in instruction.modifiers:
            groups.append([])
        if "commit_group" not in instruction.modifiers:
            while len(groups) > 1 + int(instruction.operands[0] if instruction.operands else 0):
                for finish in groups.pop(0):
                    finish()


def as_list(operand):
    return operand if isinstance(operand, list) else [operand]


def _load(threads, memory, instruction):
    results, (kind,), address = (
        as_list(instruction.operands[0]),
        types_of(instruction),
        instruction.operands[1],
    )
    values, running = np.zeros((threads.count, len(results)), TYPES[kind]), threads.running
    if any(modifier.startswith("param") for modifier in instruction.modifiers):
        values[:] = memory.pointers[int(address.strip("[]").rpartition("_")[2])]
    else:
        space = memory.space_of(instruction)
        values[running] = space.read(threads.address(address)[running], TYPES[kind], len(results))
    for result, column in zip(results, values.T):
        threads.put(result, column)


def _gathered(threads, operand, kind):
    return np.concatenate([threads.get(x, kind).reshape(threads.count, -1) for x in as_list(operand)], 1)


def _store(threads, memory, instruction):
    (address, sources), (kind,), running = instruction.operands, types_of(instruction), threads.running
    values = _gathered(threads, sources, kind)
    memory.space_of(instruction).write(threads.address(address)[running], values[running])


def _atomic(threads, memory, instruction):
    results, address, *sources = ["_"] * (instruction.name == "red") + instruction.operands
    (kind,), space, addresses = types_of(instruction), memory.space_of(instruction), threads.address(address)
    (function,) = (_ATOMICS[modifier] for modifier in instruction.modifiers if modifier in _ATOMICS)
    sources = [_gathered(threads, source, kind) for source in sources]
    old = np.zeros_like(sources[0])
    for thread in threads.running[:, None]:
        old[thread] = space.read(addresses[thread], old.dtype, old.shape[1])
        space.write(addresses[thread], function(old[thread], *(source[thread] for source in sources)))
    for result, columns in zip(as_list(results), np.split(old, len(as_list(results)), 1)):
        threads.put(result, columns.reshape(-1))


def _copy(threads, memory, instruction):
    """The destination holds rubbish until the copy is waited for."""
    if len(instruction.operands) < 2:
        return memory.commit_or_wait(instruction)
    (destination, source, size, *taken), running = instruction.operands, threads.running
    size, destinations = int(size, 0), threads.address(destination)[running]
    lengths = threads.get(taken[0], "u32")[running] if taken else np.full(len(running), size)
    assert np.isin(lengths, (0, size)).all()
    values = np.zeros((len(running), size), np.uint8)
    values[lengths > 0] = memory.device.read(
        threads.address(source)[running][lengths > 0], values.dtype, size
    )
    memory.shared.write(destinations, np.full_like(values, 0xFF))
    return memory.defer(instruction, lambda: memory.shared.write(destinations, values))


RULES = {"ld": _load, "st": _store, "atom": _atomic, "red": _atomic, "cp": _copy}

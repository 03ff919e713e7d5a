"""The time of a TPU's grid, where the copies of blocks run beside the body.

A step takes the longest of three things: its body, the copies that it overlaps, and the round trip of a buffer. A
buffer is filled (latency, then transfer) and used (the body) before it can be filled again, so with two buffers a
step takes at least half of that. It is this last term that makes small blocks slow.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from torch_pallas.costs.chips import Chip
from torch_pallas.costs.sampling import Steps

_STEP_CYCLES, _STREAM_CYCLES = 16, 12  # the scalar work of each step, and of each block that may move


@dataclass(frozen=True)
class Stream:
    """The blocks of one operand."""

    bytes: int  # of a block
    buffers: int
    is_output: bool
    arrives: np.ndarray  # at each sampled step, whether its block is another than the step before had
    leaves: np.ndarray  # and whether the next step's is another

    @property
    def copying(self) -> np.ndarray:
        """Whether a copy runs during each step: of the next input block, or of the last output block."""
        return self.arrives if self.is_output else self.leaves


@dataclass(frozen=True)
class Timing:
    seconds: float
    bytes: float


def time_of(
    steps: Steps, streams: Sequence[Stream], body: np.ndarray, copied: float, chip: Chip, cores: int
) -> Timing:
    """`body` and `copied` are the seconds of each sampled step's body, and the bytes of all its own copies."""
    if not steps.count:
        return Timing(0.0, 0.0)
    own = copied * body / (steps.total(body) or 1)  # a step may start the copies of the next
    moved = sum((stream.bytes * stream.copying for stream in streams), own)
    transfer = moved * cores / chip.hbm_bandwidth
    moving = sum(bool(stream.copying.any()) for stream in streams)
    body = body + (_STEP_CYCLES + _STREAM_CYCLES * moving) / chip.hertz
    step = np.maximum(body, transfer)
    for stream in streams:
        step = np.maximum(step, stream.copying * _round_trip(stream, body, transfer, chip))
    # Nothing hides the first blocks' arrival, or the last ones' leaving.
    ends = sum(stream.bytes for stream in streams)
    waits = len({stream.is_output for stream in streams}) * chip.latency
    seconds = steps.total(step) / cores + waits + ends / chip.hbm_bandwidth
    return Timing(seconds, steps.total(moved) + ends)


def _round_trip(stream: Stream, body: np.ndarray, transfer: np.ndarray, chip: Chip) -> np.ndarray:
    if stream.buffers == 1:
        return chip.latency + transfer + body
    if stream.is_output:
        # A step ends by waiting for the last step's output, so only one is ever on its way.
        return np.asarray(chip.latency + stream.bytes / chip.hbm_bandwidth)
    alone = (chip.latency + transfer) / (stream.buffers - 1)
    return np.where(stream.arrives, (chip.latency + transfer + body) / stream.buffers, alone)

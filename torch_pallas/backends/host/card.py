"""What running a program asks of a GPU or a CPU."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from torch_pallas.backends.place import Runner
from torch_pallas.errors import Location
from torch_pallas.ir.program import Program
from torch_pallas.targets import Target

Tensors = Sequence[torch.Tensor]


class Card(Protocol):
    """The functions that it returns get contiguous, aligned tensors."""

    device: torch.device

    @property
    def target(self) -> Target: ...

    def keep(self, constants: Tensors) -> list[torch.Tensor]:
        """Copy CPU tensors to the card, for as long as a program lives."""

    def note_use(self, constants: Tensors) -> None:
        """A call is about to read what `keep` gave, and may be recorded for replays that outlive the program."""

    def launcher(self, kernel: Any) -> Callable[[Tensors], None]:
        """The function takes a tensor for each operand and each result of `kernel`."""

    def reader(self, what: str, location: Location | None) -> Callable[[torch.Tensor], int]:
        """The function waits for a scalar on which `what` depends."""

    def through_jax(self, program: Program, what: str, location: Location | None) -> Runner:
        """The function leaves its tensors as they are, and returns fresh ones."""

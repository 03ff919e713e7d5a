"""Derivatives and batches of a `Program`, as further programs that hold ordinary `pallas_call`s."""

from torch_pallas.autograd.batching import batched
from torch_pallas.autograd.common import is_inexact
from torch_pallas.autograd.forward_mode import pushforward
from torch_pallas.autograd.reference import REFERENCE_GRADIENT
from torch_pallas.autograd.reverse_mode import Gradient, gradient, pullback

__all__ = ["REFERENCE_GRADIENT", "Gradient", "batched", "gradient", "is_inexact", "pullback", "pushforward"]

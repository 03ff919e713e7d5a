"""Judge, time or verify one row."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import jax
import torch
import triton

from .grounds import faults, figures
from .peers import (
    peer_lookup_back,
    peer_matmul_back,
    peer_rms_back,
)
from .sides import ours, theirs


def calls(row, device, dtype=None):
    """Both sides as functions of nothing. A backward includes the forward only if the peer's does."""
    generator = torch.Generator(device).manual_seed(0)

    def real(arg):
        if isinstance(arg, torch.Tensor):
            return arg.to(device)
        return torch.empty(arg.shape, dtype=dtype or arg.dtype, device=device).normal_(
            0, 0.25, generator=generator
        )

    args = list(map(real, row.args))
    if row.grad is None:
        return lambda: row.kernel(*args, **row.kwargs), lambda: row.peer(*args)
    grad, tracked = real(row.grad), [arg.detach().requires_grad_(arg.is_floating_point()) for arg in args]
    forward = lambda: row.kernel(*tracked, **row.kwargs)
    out = forward() if row.peer in (peer_rms_back, peer_matmul_back, peer_lookup_back) else None
    leaves = [arg for arg in tracked if arg.requires_grad]
    backward = lambda: torch.autograd.grad(forward() if out is None else out, leaves, grad, retain_graph=True)
    return backward, lambda: row.peer(*args, grad)


def difference(our_call, peer_call):
    pairs = zip(jax.tree.leaves(our_call()), jax.tree.leaves(peer_call()), strict=True)
    errors = [(a.float() - b.float()).abs().max() / b.float().abs().max() for a, b in pairs]
    return torch.stack(errors).max().item()


@dataclass
class Verdict:
    name: str
    ratio: float  # of the floors, or else the difference of the values
    grounds: list[str]
    figures: Sequence[str] = ()
    cells: dict[str, str] = field(default_factory=dict)
    measured: float | None = None  # our time over the peer's, on a device

    def __str__(self):
        return f"{self.name:36}{self.ratio:9.3g}  {'FAILS: ' + ', '.join(self.grounds) if self.grounds else 'holds'}"


def timed(row, verdict):
    both = calls(row, "cuda")
    error = difference(*both)
    our, peer = (triton.testing.do_bench(call, return_mode="median") for call in both)
    grounds = {
        f"measured {our / peer:.1f}x": our > 1.5 * peer,
        f"results differ by {error:.2g}": not error < 5e-2,
    }
    return replace(
        verdict,
        grounds=verdict.grounds + [ground for ground, applies in grounds.items() if applies],
        figures=[
            *verdict.figures,
            f"  measured on {torch.cuda.get_device_name()}: {our:.3f} ms, peer {peer:.3f} ms",
        ],
        measured=our / peer,
    )


def judged(row):
    (our, lowered), peer = ours(row), theirs(row)
    left, right, grounds = figures(our), figures(peer), faults(our, peer)
    width = max(map(len, left.values()))
    lines = [row.name, f"  {'':28}{'torch_pallas':{width}}    Triton peer"]
    lines += [f"  {key:28}{left[key]:{width}}    {right[key]}" for key in left]
    lines += [f"  {'estimate':28}{lowered.estimate().seconds * 1e3:.3f} ms"]
    cells = {
        "Job": row.name,
        "Our floor": left["floor"],
        "Floor over the peer's": f"{our.floor / peer.floor:.2f}",
        "Bytes over the peer's": f"{our.moved / peer.moved:.2f}",
        "Holds": ", ".join(grounds) or "yes",
    }
    verdict = Verdict(row.name, our.floor / peer.floor, grounds, lines, cells)
    return timed(row, verdict) if torch.cuda.is_available() else verdict


def verified(row):
    error = difference(*calls(row, "cpu", torch.float32))
    return Verdict(
        row.name, error, [] if error < (2e-2 if "paged" in row.name else 1e-4) else ["the results differ"]
    )

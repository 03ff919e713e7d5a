"""Judge, time or verify the rows."""

import argparse

import jax
import torch
import triton

import torch_pallas as tp

from .grounds import faults, figures
from .peers import (
    peer_lookup_back,
    peer_matmul_back,
    peer_rms_back,
)
from .rows import rows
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


def timed(row):
    """NOT YET RUN: this was written on a machine with no GPU."""
    both = calls(row, "cuda")
    error = difference(*both)
    our, peer = (triton.testing.do_bench(call, return_mode="median") for call in both)
    print(f"  measured on {torch.cuda.get_device_name()}: {our:.3f} ms, peer {peer:.3f} ms")
    grounds = {
        f"measured {our / peer:.1f}x": our > 1.5 * peer,
        f"results differ by {error:.2g}": not error < 5e-2,
    }
    return [ground for ground, applies in grounds.items() if applies]


def judged(row):
    (our, lowered), peer = ours(row), theirs(row)
    left, right, estimate = figures(our), figures(peer), lowered.estimate().seconds
    width = max(map(len, left.values()))
    print(f"{row.name}\n  {'':28}{'torch_pallas':{width}}    Triton peer")
    for key in left:
        print(f"  {key:28}{left[key]:{width}}    {right[key]}")
    print(f"  {'.estimate()':28}{estimate * 1e3:.3f} ms{', BELOW the floor' * (estimate < 0.95 * our.floor)}")
    grounds = faults(our, peer) + (timed(row) if torch.cuda.is_available() else [])
    return f"{our.floor * 1e3:9.3f}{peer.floor * 1e3:9.3f}{estimate * 1e3:9.3f}", grounds


def verified(row):
    error = difference(*calls(row, "cpu", torch.float32))
    return f"{error:9.1e}", [] if error < (2e-2 if "paged" in row.name else 1e-4) else ["the results differ"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", help="only the rows whose names hold one of these")
    parser.add_argument(
        "--verify", action="store_true", help="compare the two sides' values on the CPU, at small sizes"
    )
    options, lines, held = parser.parse_args(), [], 0
    chosen = [row for row in rows(options.verify) if any(name in row.name for name in options.names or [""])]
    print(f"torch {torch.__version__}, jax {jax.__version__}, triton {triton.__version__}\n")
    for row in chosen:
        try:
            numbers, grounds = (verified if options.verify else judged)(row)
        except tp.KernelError as error:
            numbers, grounds = " " * 27, [f"refused: {str(error).splitlines()[0]}"]
        held += not grounds
        lines.append(f"{row.name:33}{numbers}  {'FAILS: ' + ', '.join(grounds) if grounds else 'holds'}")
        print(lines[-1], end="\n\n", flush=True)
    print(
        f"{'':33}{'error' if options.verify else 'floor     peer estimate  (ms)':>{9 if options.verify else 33}}"
    )
    print(*lines, sep="\n")
    if not options.verify and not torch.cuda.is_available():
        print("There is no CUDA device, so nothing was timed. Floors are counted from machine code.")
    print(f"{held}/{len(chosen)} rows hold")
    return held < len(chosen)

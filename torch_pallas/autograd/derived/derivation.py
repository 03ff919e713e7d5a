"""The derived reverse rule of one call."""

import functools
from typing import Any

from jax.tree_util import Partial

from torch_pallas.autograd.body.nodes import Ref
from torch_pallas.autograd.common import Arrays, Flags, is_inexact, pick, present
from torch_pallas.autograd.custom import Rule
from torch_pallas.autograd.derived.backward import Backward, backward_of
from torch_pallas.autograd.derived.checkpoints import checkpoints, ports_of, recording
from torch_pallas.autograd.derived.primal import Primal, nbytes
from torch_pallas.autograd.derived.stripes import in_stripes
from torch_pallas.autograd.derived.tape import changing, sites
from torch_pallas.ir.emit import emit
from torch_pallas.ir.record import Call

_SMALL = 2**18  # bytes of checkpoints that are not worth avoiding


def derive(call: Call, moving: Flags, *, padded: bool = False, budget: int | None = None) -> Rule:
    """Return the reverse rule for the moving arguments of `call`, or raise `Underivable`.

    Checkpoints should fit in `budget` bytes, which is by default the size of the operands.
    """
    primal = Primal(call, padded=padded)
    kernel = primal.kernel
    given = [*kernel.prefetch, *kernel.inputs]
    wanted = pick(moving, given)
    possible = checkpoints(kernel, sites(kernel.ops, changing(kernel.ops)), primal.carried)

    @functools.cache
    def backward(used: Flags) -> Backward:
        made = backward_of(primal, possible, wanted, set(pick(used, kernel.outputs)))
        for each in made.kernels:
            each.record.equation  # noqa: B018 (whatever cannot be traced fails here, in time for the fallback)
        return made

    # Every site is kept at first. Those that the backward still reads once it is simplified are needed.
    needed = backward(tuple(map(is_inexact, kernel.outputs))).inputs
    kept = {site: checkpoint for site, checkpoint in possible.items() if checkpoint.ref in needed}
    budget = budget or max(primal.nbytes, _SMALL)
    excess = sum(map(nbytes, ports_of(kept).values())) / budget
    again = functools.partial(derive, padded=primal.padded, budget=budget)
    if excess > 1 and (striped := in_stripes(primal, moving, excess, again)):
        return striped
    recorder = recording(kernel, kept)
    names = [ref for ref in (*given, *ports_of(kept)) if ref in needed]

    def pull(saved: Arrays, cotangents: Arrays) -> list[Any]:
        ended = backward(present(cotangents))(dict(zip(names, saved)), dict(zip(kernel.outputs, cotangents)))

        def gradient(ref: Ref) -> Any:
            parts = [
                ended[r] for r in (ref, *(o for o, s in kernel.aliases.items() if s is ref)) if r in ended
            ]
            return sum(parts[1:], parts[0]).astype(ref.dtype) if parts else None

        return [gradient(ref) if ref in wanted else None for ref in given]

    def forward(args: Arrays) -> tuple[Arrays, Partial]:
        arrays = dict(zip(given, args))
        arrays.update(recorder(arrays) if kept else zip(kernel.outputs, emit(call, args)))
        return [arrays[ref] for ref in kernel.outputs], Partial(pull, [arrays[ref] for ref in names])

    return forward

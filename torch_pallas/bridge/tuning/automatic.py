"""`@tp.kernel(tune=...)`: fill in the static arguments that a call leaves out."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import torch

from torch_pallas._private import chips
from torch_pallas.bridge.keys import trees
from torch_pallas.bridge.keys.definition import Definition
from torch_pallas.bridge.keys.signature import Signature, left_to_tune, signature_of_arrays, with_keywords
from torch_pallas.bridge.keys.space import Space, Statics, candidates_of, left_out
from torch_pallas.bridge.plan import Mask
from torch_pallas.bridge.tuning import running
from torch_pallas.bridge.tuning.search import NoCandidateError, Request, likeliest
from torch_pallas.caches.memory import Memo
from torch_pallas.targets import CPU

_QUIET_SECONDS = 3.0
# A forward and its backward must agree on the choice, so this outlasts the plans. Its entries are small.
_CHOICES: Memo[Statics] = Memo(2**14)


def completed(signature: Signature, tensors: Sequence[torch.Tensor] = (), wanted: Mask = ()) -> Signature:
    """Return the signature with the best statics added as keywords. With `wanted`, the backward counts too."""
    space = left_to_tune(signature.definition, signature.tree)
    if not space:
        return signature
    chip = signature.recorded_for
    on_chip = replace(signature, device=torch.device("cpu"), target=signature.shaped_for, recorded_for=None)
    tuned = signature if chip is None else on_chip
    statics = _CHOICES.get(
        (tuned, wanted), lambda: _choose(tuned, space, () if chip else tensors, True, wanted)
    )
    return replace(signature, tree=with_keywords(signature.tree, statics), tuned=tuple(statics))


def for_nested_call(definition: Definition, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Statics:
    """Return the statics to add to a call on JAX's values, for the target that its caller is being traced for."""
    space = left_out(definition.tune, definition.signature, len(args), list(kwargs))
    if not space:
        return {}
    arrays: list[Any] = []
    tree = trees.flatten((tuple(args), dict(kwargs)), jax.Array, arrays)
    if not all(isinstance(size, int) for array in arrays for size in array.shape):
        return candidates_of(space)[0]  # only the shapes of the results are being asked for
    signature = replace(signature_of_arrays(definition, tree, arrays), target=chips.target() or CPU)
    # The caller's trace is what exports and caches are keyed by, so a clock must not change it.
    return _CHOICES.get((signature, "nested"), lambda: _choose(signature, space, (), may_time=False))


def _choose(
    signature: Signature, space: Space, tensors: Sequence[torch.Tensor], may_time: bool, wanted: Mask = ()
) -> Statics:
    signature.arguments  # noqa: B018 (a wrong call is not the candidates' fault)
    given = running.given_values(signature, tensors)
    request = Request(
        signature, space, given, may_time and running.can_time(signature, given), for_any_values=True
    )
    if not request.is_timed and signature.target == CPU:
        return likeliest(request)
    if wanted:
        # If no candidate has a backward, the forward still runs, and it is `backward()` that says why not.
        with contextlib.suppress(NoCandidateError):
            return running.run(replace(request, wanted=wanted), _QUIET_SECONDS).best
    try:
        return running.run(request, _QUIET_SECONDS).best
    except NoCandidateError:
        if not signature.definition.fallback:
            raise
        return likeliest(request)

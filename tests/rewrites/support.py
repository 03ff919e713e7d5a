"""Turn a function of arrays into a kernel of one step, and compare its simulation with Pallas's interpreter."""

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.experimental import pallas as pl

import torch_pallas as tp

SPECIAL = [np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, 1.0]
TOLERANCES = {"float32": 2e-5, "float16": 2e-3, "bfloat16": 2e-2}


def floats(*shape, dtype=torch.float32):
    def make(rng, special):
        values = rng.normal(size=shape)
        if special:
            values.flat[rng.integers(values.size, size=len(SPECIAL))] = SPECIAL
        return torch.tensor(values).to(dtype)

    return make


def integers(*shape, dtype=torch.int32):
    def make(rng, special):
        limits = torch.iinfo(dtype)
        low, high = (limits.min, limits.max) if special else (max(limits.min, -9), 9)
        return torch.tensor(rng.integers(low, high, shape)).to(dtype)

    return make


def indices(limit, *shape):
    """The special ones stray out of bounds on both sides."""
    return lambda rng, special: torch.tensor(rng.integers(-3 * special, limit + 3 * special, shape)).int()


def inputs(makers, special=False):
    rng = np.random.default_rng(0)
    return [make(rng, special) for make in makers]


def one_step(function, interpret=False):
    def flat(*values):
        return [jnp.atleast_1d(x) for x in jax.tree.leaves(function(*values))]

    def body(*refs, count):
        for ref, result in zip(refs[count:], flat(*(ref[...] for ref in refs[:count]))):
            ref[...] = result

    def operation(*args):
        shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in jax.eval_shape(flat, *args)]
        step = lambda *refs: body(*refs, count=len(args))
        return pl.pallas_call(step, out_shape=shapes, interpret=interpret)(*args)

    return operation


def as_array(tensor):
    wide = tensor.float() if tensor.is_floating_point() else tensor
    return wide.numpy().astype(jnp.dtype(str(tensor.dtype).removeprefix("torch.")))


def assert_matches(found, expected):
    """Each element must match by itself, to the rounding of a typical element."""
    for position, (ours, theirs) in enumerate(
        zip(map(as_array, found), map(np.asarray, expected), strict=True)
    ):
        assert ours.dtype == theirs.dtype
        tolerance = TOLERANCES.get(theirs.dtype.name, 0)
        ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
        finite = abs(theirs[np.isfinite(theirs)])
        typical = np.median(finite) if finite.size else 0
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance * typical, err_msg=f"result {position}")


def check_values(function, makers, chip):
    kernel, reference = tp.kernel(one_step(function)), jax.jit(one_step(function, interpret=True))
    for special in (False, True):
        args = inputs(makers, special)
        with tp.simulate(chip):
            found = kernel(*args)
        assert_matches(found, reference(*map(as_array, args)))


def lowered(function, makers, chip, optimize=None):
    return tp.lower(tp.kernel(one_step(function), optimize=optimize), inputs(makers), target=chip)

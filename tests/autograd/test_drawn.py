"""The derived backward and tangent of generated kernels, against finite differences."""

import numpy as np
from autograd.test_differences import assert_backward_is_right, changes
from drawn_kernels import drawn_kernel, seeds
from eager import Eager, drawn

from torch_pallas import autograd


@seeds(120, 2000)
def test_the_backward(seed):
    assert_backward_is_right(drawn_kernel(seed), [None, "v5e", "sm90", "cpu"][seed % 4])


@seeds(20, 400)
def test_the_tangent(seed):
    forward = drawn_kernel(seed)
    args, direction = drawn(forward.in_avals), drawn(forward.in_avals, 1)
    found = Eager(in_doubles=True)(autograd.pushforward(forward, (True,) * len(args)), *args, *direction)
    np.testing.assert_allclose(found[-1], changes(forward, args, direction)[0], 1e-5, 1e-6)

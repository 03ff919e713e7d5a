"""What a kernel means, by Pallas's own interpreter in float64 and by finite differences. No torch_pallas here."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

STEP = 1e-6
MOST_PROBES = 96  # elements of each argument whose gradient is measured


def _x64(enabled):
    return (jax.enable_x64 if hasattr(jax, "enable_x64") else jax.experimental.enable_x64)(enabled)


def is_real(array):
    return jnp.issubdtype(array.dtype, jnp.floating)


def widened(arrays):
    return [array.astype(np.float64) if is_real(array) else array for array in arrays]


def arguments_for(module):
    rng = np.random.default_rng(module.SEED)
    if hasattr(module, "arguments"):
        return module.arguments(rng)
    arrays = [
        (rng.integers(-3, 4, shape) if "int" in dtype else rng.uniform(-1, 1, shape)).astype(jnp.dtype(dtype))
        for shape, dtype in module.ARGUMENTS
    ]
    return [*arrays, np.array(module.TABLE, np.int32)]


class Oracle:
    def __init__(self, module):
        self.module, self.arguments = module, arguments_for(module)
        self._run = self._compiled(widened(self.arguments), wide=True)
        self.results = self._run(widened(self.arguments))
        rng = np.random.default_rng([module.SEED, 1])
        # Eighths are exact in every dtype.
        self.cotangents = [rng.integers(-8, 9, result.shape) / 8 for result in self.results]

    def _compiled(self, arguments, wide):
        with _x64(wide):
            function = functools.partial(self.module.function, wide=wide, interpret=True)
            # XLA's fusion can store a shifted part of an array over what it has yet to read.
            compiled = jax.jit(function).lower(*arguments).compile({"xla_disable_hlo_passes": "fusion"})

        def run(arrays):
            with _x64(wide):
                return [np.asarray(result) for result in compiled(*arrays)]

        return run

    @functools.cached_property
    def rounded_results(self):
        """What the interpreter gives in the kernel's own dtypes."""
        return widened(self._compiled(self.arguments, wide=False)(self.arguments))

    @functools.cached_property
    def gradients(self):
        if not hasattr(self.module, "plain"):
            return self.gradients_at(widened(self.arguments))
        with _x64(True):
            pulled = jax.jit(lambda *arrays: jax.vjp(self.module.plain, *arrays)[1](self.cotangents))
            return [np.asarray(gradient) for gradient in pulled(*widened(self.arguments))]

    def gradients_at(self, arrays):
        """One for each floating argument. NaN where it was not measured, or where the kernel has a kink."""

        def loss():
            return sum(np.vdot(result, weight) for result, weight in zip(self._run(arrays), self.cotangents))

        rng, centre, gradients = np.random.default_rng(0), loss(), []
        for array in filter(is_real, arrays):
            gradients.append(np.full(array.shape, np.nan))
            for index in rng.permutation(array.size)[:MOST_PROBES]:
                value, slopes = array.flat[index], []
                for step in (STEP, -STEP):
                    array.flat[index] = value + step
                    slopes.append((loss() - centre) / step)
                array.flat[index] = value
                if np.isclose(*slopes, rtol=1e-3, atol=1e-3):
                    gradients[-1].flat[index] = np.mean(slopes)
        return gradients

"""Complex numbers, which neither Mosaic nor Triton has. An array is a plane of real parts and one of imaginary parts.

out[...] = a[...] * b[...]   on c64[8, 128]      out[0] = a[0] * b[0] - a[1] * b[1]   on f32[2, 8, 128]
                                                 out[1] = a[0] * b[1] + a[1] * b[0]
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from torch_pallas._private import jaxprs, refs
from torch_pallas._private.types import Array, Equation
from torch_pallas.ir.effects import COPIES
from torch_pallas.ir.operands import Change, Relayout, change_operands
from torch_pallas.ir.record import Call, Operand
from torch_pallas.ir.stand_in_types import StandIn, bind, retyped
from torch_pallas.layouts.tidying import without_pipelines

_PARTS: dict[np.dtype, np.dtype] = {np.dtype("c8"): np.dtype("f4"), np.dtype("c16"): np.dtype("f8")}
# These do the same to each part.
_LINEAR = {*COPIES, *refs.ACCESSES} - {"atomic_rmw"} | set(
    """add add_any broadcast_in_dim concatenate copy cumsum dynamic_slice dynamic_update_slice gather neg pad reduce_sum
    repeat reshape rev roll scatter scatter-add select_n slice split squeeze stack stage stop_gradient sub tile
    transpose unstack""".split()  # noqa: SIM905
)


class Parts(NamedTuple):
    real: Any
    imag: Any


def _product(a: Parts, b: Parts, times: Callable[[Array, Array], Array] = jnp.multiply) -> Parts:
    return Parts(times(a.real, b.real) - times(a.imag, b.imag), times(a.real, b.imag) + times(a.imag, b.real))


def _quotient(a: Parts, b: Parts) -> Parts:
    """Complex division. The divisor is scaled first, so that its square neither overflows nor underflows."""
    scale = jnp.maximum(abs(b.real), abs(b.imag))
    unit = Parts(b.real / scale, -b.imag / scale)
    size = (unit.real * unit.real + unit.imag * unit.imag) * scale
    return Parts(*(part / size for part in _product(a, unit)))


def _modulus(z: Parts) -> Array:
    large, small = jnp.maximum(abs(z.real), abs(z.imag)), jnp.minimum(abs(z.real), abs(z.imag))
    return large * jnp.sqrt(1 + jnp.square(jnp.where(large == small, 1, small / large)))


def _one(z: Parts) -> Parts:
    return Parts(jnp.ones_like(z.real), jnp.zeros_like(z.real))


def _exp(z: Parts) -> Parts:
    size = jnp.exp(z.real)
    return Parts(size * jnp.cos(z.imag), jnp.where(z.imag == 0, z.imag, size * jnp.sin(z.imag)))


def _expm1(z: Parts) -> Parts:
    return Parts(jnp.expm1(z.real) * jnp.cos(z.imag) - 2 * jnp.square(jnp.sin(z.imag / 2)), _exp(z).imag)


def _log(z: Parts) -> Parts:
    return Parts(jnp.log(_modulus(z)), jnp.arctan2(z.imag, z.real))


def _log1p(z: Parts) -> Parts:
    far, near = _log(Parts(1 + z.real, z.imag)), jnp.log1p(z.real * (2 + z.real) + z.imag * z.imag) / 2
    return Parts(jnp.where(_modulus(z) < 0.5, near, far.real), far.imag)


def _sqrt(z: Parts) -> Parts:
    large = jnp.sqrt(_modulus(z) / 2 + abs(z.real) / 2)
    small, is_right = jnp.where(large == 0, 0, abs(z.imag) / (2 * large)), z.real >= 0
    imag = jnp.where(is_right, small, large)
    return Parts(jnp.where(is_right, large, small), jnp.where(z.imag < 0, -imag, imag))


def _tanh(z: Parts) -> Parts:
    t, sine, cosine = jnp.tanh(z.real), jnp.sin(z.imag), jnp.cos(z.imag)
    return _quotient(Parts(t * cosine, sine), Parts(cosine, t * sine))


def _power(z: Parts, exponent: Parts) -> Parts:
    is_zero, result = (z.real == 0) & (z.imag == 0), _exp(_product(exponent, _log(z)))
    return Parts(
        jnp.where(is_zero, (exponent.real == 0) & (exponent.imag == 0), result.real),
        jnp.where(is_zero, 0, result.imag),
    )


def _integer_power(z: Parts, y: int) -> Parts:
    if y < 0:
        return _quotient(_one(z), _integer_power(z, -y))
    if y < 2:
        return z if y else _one(z)
    half = _integer_power(_product(z, z), y // 2)
    return _product(half, z) if y % 2 else half


def _turned(z: Parts, sign: int = 1) -> Parts:
    """Multiply by i, or by -i."""
    return Parts(-sign * z.imag, sign * z.real)


def _sin(z: Parts) -> Parts:
    return Parts(jnp.sin(z.real) * jnp.cosh(z.imag), jnp.cos(z.real) * jnp.sinh(z.imag))


def _cos(z: Parts) -> Parts:
    return Parts(jnp.cos(z.real) * jnp.cosh(z.imag), -jnp.sin(z.real) * jnp.sinh(z.imag))


def _logistic(z: Parts) -> Parts:
    half = _tanh(Parts(z.real / 2, z.imag / 2))
    return Parts((1 + half.real) / 2, half.imag / 2)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "real": lambda z: z.real,
    "imag": lambda z: z.imag,
    "complex": lambda real, imag: Parts(*jnp.broadcast_arrays(real.real, imag.real)),
    "conj": lambda z: Parts(z.real, -z.imag),
    "eq": lambda a, b: (a.real == b.real) & (a.imag == b.imag),
    "ne": lambda a, b: (a.real != b.real) | (a.imag != b.imag),
    "mul": _product,
    "div": _quotient,
    "square": lambda z: _product(z, z),
    "abs": _modulus,
    "sign": lambda z: Parts(*(jnp.where(_modulus(z) == 0, 0, part / _modulus(z)) for part in z)),
    "exp": _exp,
    "exp2": lambda z: _exp(Parts(*(part * float(np.log(2)) for part in z))),
    "expm1": _expm1,
    "log": _log,
    "log1p": _log1p,
    "sqrt": _sqrt,
    "rsqrt": lambda z: _quotient(_one(z), _sqrt(z)),
    "pow": _power,
    "sin": _sin,
    "cos": _cos,
    "tan": lambda z: _turned(_tanh(_turned(z)), -1),
    "sinh": lambda z: _turned(_sin(_turned(z)), -1),
    "cosh": lambda z: _cos(_turned(z)),
    "tanh": _tanh,
    "logistic": _logistic,
}


def _as_parts(x: Any, dtype: np.dtype) -> Parts:
    parts = x if isinstance(x, Parts) else (x, jnp.zeros(jnp.shape(x), dtype))
    return Parts(*(jnp.asarray(part).astype(dtype) for part in parts))


class _Planes(StandIn):
    def replaces(self, dtype: np.dtype) -> bool:
        return dtype in _PARTS

    def constant(self, value: np.ndarray) -> Parts:
        return Parts(value.real[()], value.imag[()])

    def memory(self, shape: tuple[int, ...], dtype: np.dtype) -> tuple[tuple[int, ...], np.dtype]:
        return (2, *shape), _PARTS[dtype]

    def view(self, ref: Any) -> Parts:
        return Parts(ref.at[0], ref.at[1])

    def compute(self, eqn: Equation, *args: Any) -> list[Any]:
        name, params = eqn.primitive.name, retyped(eqn, _PARTS)
        if name in _LINEAR and all(isinstance(t, refs.Indexer) for t in refs.transforms_of(eqn)):
            parts = ([x[n] if isinstance(x, Parts) else x for x in args] for n in (0, 1))
            sides = [bind(eqn, *operands, **_parameters(eqn, n)) for n, operands in enumerate(parts)]
            return list(map(Parts, *sides))
        out = eqn.outvars[0].aval if eqn.outvars else None
        if name == "convert_element_type" and out is not None:
            (z,) = args
            if self.is_in(out):
                return [_as_parts(z, _PARTS[out.dtype])]
            return [
                (z.real != 0) | (z.imag != 0) if out.dtype == bool else jnp.asarray(z.real).astype(out.dtype)
            ]
        dtype = next(_PARTS[a.aval.dtype] for a in (*eqn.outvars, *eqn.invars) if self.is_in(a.aval))
        if name == "iota":
            return [_as_parts(bind(eqn, **params)[0], dtype)]
        if name in ("dot_general", "conv_general_dilated"):
            left, right = (_as_parts(x, dtype) for x in args)
            return [_product(left, right, lambda a, b: bind(eqn, a, b, **params)[0])]
        if name == "integer_pow":
            return [_integer_power(_as_parts(args[0], dtype), eqn.params["y"])]
        if name in _FUNCTIONS:
            return [_FUNCTIONS[name](*(_as_parts(x, dtype) for x in args))]
        raise self.refusal(eqn, "complex numbers")


def _parameters(eqn: Equation, part: int) -> dict[str, Any]:
    """A gather holds the value that it fills with, and a scatter the function that adds two elements."""
    if (fill := eqn.params.get("fill_value")) is not None:
        return {"fill_value": (np.real, np.imag)[part](fill)}
    if (combine := eqn.params.get("update_jaxpr")) is None:
        return {}
    scalar = np.zeros((), _PARTS[combine.invars[0].aval.dtype])
    return {"update_jaxpr": jaxprs.opened(jaxprs.trace(lambda a, b: [a + b], [scalar, scalar]))}


def _in_planes(operand: Operand) -> Change:
    planes = operand.replace(
        shape=(2, *operand.shape),
        dtype=_PARTS[np.dtype(operand.dtype)],
        block=(pl.Blocked(2), *operand.block),
        index_map=lambda *step: (0, *operand.index_map(*step)),
    )
    relayout = Relayout(
        "planes", lambda z: jnp.stack([jnp.real(z), jnp.imag(z)]), lambda x: lax.complex(x[0], x[1])
    )
    return Change(planes, relayout=relayout)


def without_complex_numbers(call: Call, target: str) -> Call:
    planes, why = _Planes(target), f"{target} has no complex numbers"
    use = planes.first_use(call.jaxpr)
    if use is None and not any(planes.is_in(var.aval) for var in call.jaxpr.invars):
        return call
    call = without_pipelines(call)
    body, changes = call.jaxpr, {n: _in_planes(o) for n, o in enumerate(call.operands) if planes.is_in(o)}
    changed = change_operands(call, changes).replace(
        scratch=tuple(planes.allocation(var.aval) for var in body.invars[len(call.operands) :])
    )
    changed = changed.with_traced(lambda *given: planes.replay(body, planes.viewed(given, body.invars)))
    for ref in changes:
        what = "passed a complex operand as two planes"
        changed = changed.noting(what, why, argument=call.operands[ref].name, cost="one copy of the array")
    return changed.noting(
        "complex arithmetic on real and imaginary parts",
        why,
        None if use is None else jaxprs.location_of(use),
    )

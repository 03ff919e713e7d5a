"""`tp.kernel`."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, ParamSpec, TypedDict, TypeVar, Unpack, overload

import torch
from torch.compiler import is_dynamo_compiling

from torch_pallas._private import torch_state
from torch_pallas._private.torch_state import is_any_autocast_on
from torch_pallas.bridge.calls import autocast, calling, ops
from torch_pallas.bridge.graphs import encoding
from torch_pallas.bridge.keys.definition import Definition, Mutates, define
from torch_pallas.bridge.keys.signature import caller
from torch_pallas.errors import KernelError

P = ParamSpec("P")
Decorated = TypeVar("Decorated", bound=Callable[..., Any])


class Kernel(Generic[P]):
    """A JAX function that takes and returns torch tensors. `tp.kernel` makes one.

    A kernel keeps its function's name, signature and docstring, so type checkers check its calls. `__wrapped__` is the
    JAX function.
    """

    def __init__(self, definition: Definition) -> None:
        functools.update_wrapper(self, definition.function, updated=())
        ops.register(definition)
        self.definition = definition
        torch_state.compile_as(self, lambda *args, **kwargs: self(*args, **kwargs))

    @torch_state.opaque_to_dynamo
    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        if is_dynamo_compiling():
            from torch_pallas.bridge.calls import capture

            return capture.call(self.definition, args, kwargs)
        definition = self.definition
        definition.watch.current()
        if is_any_autocast_on() and autocast.is_asked_for(definition):
            return calling.call(definition, *autocast.cast(definition, args, kwargs))
        return calling.call(definition, args, kwargs)

    def prepared(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """Return a call's arguments as the function takes them. `flex_attention` traces its torch functions here."""
        return args, kwargs

    def backward(self, rule: Decorated) -> Decorated:
        """Give the kernel a backward of your own, in place of the derived one.

            @rms_norm.backward
            def _(grad, out, x, weight, eps=1e-6):
                return dx, dweight

        `rule` is JAX code. It gets the gradient of the result, the result, and the call's own arguments. It
        returns one entry for each tensor argument, with None where there is no gradient.
        """
        function = rule.definition.function if isinstance(rule, Kernel) else rule
        if not callable(function):
            raise KernelError(
                f"{self.definition.name}.backward takes a function, but got {rule!r}.", location=caller()
            )
        definition = dataclasses.replace(self.definition, rule=function)
        ops.register(definition)
        self.definition = definition
        return rule

    def __repr__(self) -> str:
        return f"<torch_pallas kernel {self.definition.op_name}{self.definition.signature}>"

    def __deepcopy__(self, memo: dict[int, Any]) -> "Kernel[P]":
        return self

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Pickle by name, as a function does, or else as the call of `tp.kernel` that made it."""
        name = getattr(self, "__qualname__", "")
        if encoding.find(self.__module__, name) is self:
            return name
        return _restored, (self.definition.function, self.definition.op_name, self.definition.options)


def _restored(function: Callable[..., Any], op_name: str, options: Mapping[str, Any]) -> Kernel[Any]:
    """Pickles of format 2 name this function, so it keeps its place and its parameters."""
    return Kernel(Definition(function, op_name, **options))


def _remade(
    function: Callable[..., Any],
    op_name: str,
    mutates: tuple[str, ...],
    fallback: bool,
    rule: Callable[..., Any] | None,
    later_options: Mapping[str, Any] | None = None,
) -> Kernel[Any]:
    """Pickles of format 1 name this function."""
    options = {"mutates": mutates, "fallback": fallback, "rule": rule, **(later_options or {})}
    return _restored(function, op_name, options | {"is_from_format_1": True})


class Options(TypedDict, total=False):
    name: str | None
    mutates: Mutates
    fallback: bool
    autocast: bool | torch.dtype
    optimize: bool | None
    tune: Mapping[str, Sequence[Any]] | None


@overload
def kernel(function: Callable[P, Any], /, **options: Unpack[Options]) -> Kernel[P]: ...
@overload
def kernel(**options: Unpack[Options]) -> Callable[[Callable[P, Any]], Kernel[P]]: ...
def kernel(  # type: ignore[misc]
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    mutates: Mutates = (),
    fallback: bool = False,
    autocast: bool | torch.dtype = False,
    optimize: bool | None = None,
    tune: Mapping[str, Sequence[Any]] | None = None,
) -> Any:
    """Make a JAX function, with any number of `pallas_call`s in it, callable on torch tensors.

        @tp.kernel
        def double(x):
            def body(x_ref, out_ref):
                out_ref[...] = 2 * x_ref[...]

            return pl.pallas_call(body, out_shape=jax.ShapeDtypeStruct(x.shape, x.dtype))(x)

    Tensors in any pytree are operands. Every other argument is static, and must be hashable.

    Args:
        name: the custom op's name, such as `"mylib::double"`. The default is `torch_pallas::` and the function's name.
        mutates: the names of arguments to update in place. The function returns their new values, and the caller gets
            the other results. Where neither an alias nor the shapes show which result is the new value, give its index
            or key, as in `{"state": 1}`.
        fallback: run a `pallas_call` that the target refuses as plain XLA, with a warning.
        autocast: under `torch.autocast`, cast floating tensors to this dtype, or to the block's own dtype if True.
        optimize: which kernels to rewrite for speed on a TPU, as by merging small blocks. None means derived
            backwards and kernels that need a repair anyway. True means every kernel, and allows a cheaper `erf`.
            False turns it off.
        tune: values to try for static arguments, as in `{"block": (128, 256)}`. A call that leaves such an argument out
            gets the best value for its shapes and device, as `tp.tune` would choose it.
    """
    options = Options(
        name=name, mutates=mutates, fallback=fallback, autocast=autocast, optimize=optimize, tune=tune
    )
    if function is None:
        return functools.partial(kernel, **options)
    if isinstance(function, Kernel):
        inner = function.definition
        return Kernel(dataclasses.replace(define(inner.function, **options), rule=inner.rule))
    return Kernel(define(function, **options))


def definition_of(candidate: object, taker: str) -> Definition:
    """Return what the user wrote, for the public function `taker` that takes a kernel."""
    if not isinstance(candidate, Kernel):
        raise KernelError(
            f"{taker} takes a kernel, but got {candidate!r}.",
            location=caller(),
            remedy="Decorate it with @tp.kernel.",
        )
    return candidate.definition

"""`tp.kernel`."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Generic, ParamSpec, TypeVar, overload

from torch.compiler import is_dynamo_compiling

from torch_pallas._private import torch_state
from torch_pallas.bridge import calling, encoding, ops
from torch_pallas.bridge.definition import Definition, define
from torch_pallas.bridge.signature import caller
from torch_pallas.errors import KernelError

P = ParamSpec("P")
Rule = TypeVar("Rule", bound=Callable[..., Any])


class Kernel(Generic[P]):
    """A JAX function that takes and returns torch tensors. `tp.kernel` makes one."""

    def __init__(self, definition: Definition) -> None:
        functools.update_wrapper(self, definition.function, updated=())
        ops.register(definition)
        self.definition = definition
        torch_state.compile_as(self, lambda *args, **kwargs: self(*args, **kwargs))

    @torch_state.opaque_to_dynamo
    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> Any:
        if is_dynamo_compiling():
            from torch_pallas.bridge import capture

            return capture.call(self.definition, args, kwargs)
        return calling.call(self.definition, args, kwargs)

    def backward(self, rule: Rule) -> Rule:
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
        definition = self.definition
        return _remade, (
            definition.function,
            definition.op_name,
            definition.mutates,
            definition.fallback,
            definition.rule,
        )


def _remade(function: Any, op_name: str, mutates: tuple[str, ...], fallback: bool, rule: Any) -> Kernel[Any]:
    """Pickles name this function, so it keeps its place and its parameters."""
    return Kernel(Definition(function, op_name, mutates, fallback, rule))


@overload
def kernel(
    function: Callable[P, Any],
    /,
    *,
    name: str | None = None,
    mutates: Sequence[str] = (),
    fallback: bool = False,
) -> Kernel[P]: ...
@overload
def kernel(
    *, name: str | None = None, mutates: Sequence[str] = (), fallback: bool = False
) -> Callable[[Callable[P, Any]], Kernel[P]]: ...
def kernel(
    function: Any = None, /, *, name: str | None = None, mutates: Sequence[str] = (), fallback: bool = False
) -> Any:
    """Make a JAX function, with any number of `pallas_call`s in it, callable on torch tensors.

        @tp.kernel
        def double(x):
            def body(x_ref, out_ref):
                out_ref[...] = 2 * x_ref[...]

            return pl.pallas_call(body, out_shape=jax.ShapeDtypeStruct(x.shape, x.dtype))(x)

    Tensors in any pytree are operands. Every other argument is static, and must be hashable.

    Args:
        name: the custom op's name, such as `"mylib::double"`.
        mutates: arguments to update in place. The function returns their new values first, in this order,
            and the caller gets the other results.
        fallback: run a call that cannot be repaired for the target as plain XLA, with a warning.
    """
    if function is None:
        return functools.partial(kernel, name=name, mutates=mutates, fallback=fallback)
    if isinstance(function, Kernel):
        inner = function.definition
        return Kernel(dataclasses.replace(define(inner.function, name, mutates, fallback), rule=inner.rule))
    return Kernel(define(function, name, mutates, fallback))


def definition_of(candidate: Any, taker: str) -> Definition:
    """Return what the user wrote, for the public function `taker` that takes a kernel."""
    if not isinstance(candidate, Kernel):
        raise KernelError(
            f"{taker} takes a kernel, but got {candidate!r}.",
            location=caller(),
            remedy="Decorate it with @tp.kernel.",
        )
    return candidate.definition

"""The immutable record of one `pallas_call`. A repair is a function from record to record."""

import dataclasses
import functools
import inspect
import keyword
import math
import re
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

import jax
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from torch_pallas._private import jaxprs, pallas
from torch_pallas._private.types import Aval, Equation, Jaxpr, OpenJaxpr, Ref, Shaped
from torch_pallas.errors import Location
from torch_pallas.ir.interpret import Override, Rules, evaluate, rules_where

BlockDim: TypeAlias = pl.Blocked | pl.Squeezed | pl.Element | pl.BoundedSlice
T = TypeVar("T")
Arrays = Callable[..., Sequence[Any]]
DERIVED = "derived_by_torch_pallas"  # the name scope of the kernels that we write for a derivative


@dataclass(frozen=True)
class Rewrite:
    """One repair of a kernel.

    Attributes:
        what: what was changed.
        why: why the target needs it.
        file: the source file of the code that it concerns.
        line: the line in that file.
        argument: the name of the ref that it concerns, or None.
        cost: the copies and padding that it adds, or None if there are none.
    """

    what: str
    why: str
    file: str | None = None
    line: int | None = None
    argument: str | None = None
    cost: str | None = None
    schedules: bool = False  # whether it changes which steps there are, or their order

    @staticmethod
    def at(location: Location | None, what: str, why: str, **more: Any) -> "Rewrite":
        return Rewrite(what, why, *((location.file, location.line) if location else (None, None)), **more)

    @property
    def location(self) -> Location | None:
        return None if self.file is None or self.line is None else Location(self.file, self.line)

    def __str__(self) -> str:
        return f"{self.location or 'unknown line'}: {self.what} ({self.why})"


def describe(array: Any) -> str:
    """Write a shape and dtype as `f32[8, 128]`."""
    name = str(array.dtype)
    for long, short in (("bfloat", "bf"), ("float", "f"), ("uint", "u"), ("int", "i"), ("complex", "c")):
        name = name.replace(long, short)
    return f"{name}[{', '.join(map(str, array.shape))}]"


def space_of(allocation: Any) -> str:
    """Name the memory of an operand, a scratch or a ref type: `vmem`, `smem`, `hbm` or something rarer."""
    name = str(allocation.memory_space).lower()
    return {"none": "vmem", "default": "vmem", "any": "hbm"}.get(name, name)


def is_tiled(dim: BlockDim) -> bool:
    """Whether the index map gives a block index here, so that two blocks are either equal or disjoint."""
    return isinstance(dim, pl.Blocked | pl.Squeezed)


@dataclass(frozen=True)
class Operand:
    """An input or output array, and how the grid cuts it into blocks."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    block: tuple[BlockDim, ...]
    index_map: Callable[..., tuple[Any, ...]]  # of the grid indices, then the scalar prefetch refs
    memory_space: Any = None
    pipeline_mode: Any = None
    # The contents of a scalar prefetch array that is a constant.
    values: np.ndarray | None = field(default=None, compare=False)

    @staticmethod
    def whole(name: str, array: Any, memory_space: Any = None) -> "Operand":
        """Return an operand that every step sees in full."""
        shape = tuple(array.shape)
        block = tuple(pl.Blocked(size) for size in shape)
        return Operand(name, shape, array.dtype, block, lambda *_: (0,) * len(shape), memory_space)

    @staticmethod
    def table(name: str, size: int) -> "Operand":
        """Return a scalar prefetch array of int32."""
        return Operand.whole(name, jax.ShapeDtypeStruct((size,), np.int32), pltpu.SMEM)

    @staticmethod
    def per_step(name: str, block: Shaped, grid: Sequence[int | None], axes: Sequence[int]) -> "Operand":
        """Return an array that has such a block for each index along `axes`."""
        return Operand(
            name,
            (*(grid[axis] or 0 for axis in axes), *block.shape),
            block.dtype,
            (*[pl.Squeezed()] * len(axes), *map(pl.Blocked, block.shape)),
            lambda *step: (*(step[axis] for axis in axes), *[0] * len(block.shape)),
        )

    def in_hbm(self) -> "Operand":
        """Return the same array with no blocks, so that nothing fetches it."""
        return Operand.whole(self.name, self, pl.ANY)

    @property
    def block_shape(self) -> tuple[int, ...]:
        """The block's extent in each dimension of the array."""
        return tuple(1 if isinstance(dim, pl.Squeezed) else dim.block_size for dim in self.block)

    @property
    def ref_shape(self) -> tuple[int, ...]:
        """The shape that the body sees."""
        return tuple(dim.block_size for dim in self.block if not isinstance(dim, pl.Squeezed))

    @property
    def is_tiled(self) -> bool:
        return all(map(is_tiled, self.block))

    @property
    def block_count(self) -> int:
        return math.prod(map(self.index_limit, range(len(self.shape))))

    def index_limit(self, dim: int) -> int:
        """How many values the index map may give for a dimension: blocks, or elements for a `pl.Element`."""
        block = self.block[dim]
        if isinstance(block, pl.Element):
            return self.shape[dim] + sum(block.padding)
        return pl.cdiv(self.shape[dim], max(self.block_shape[dim], 1))

    @property
    def array(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, self.dtype)

    @property
    def spec(self) -> pl.BlockSpec:
        return pl.BlockSpec(
            self.block, self.index_map, memory_space=self.memory_space, pipeline_mode=self.pipeline_mode
        )

    def replace(self, **changes: Any) -> "Operand":
        if "shape" in changes or "dtype" in changes:
            changes.setdefault("values", None)
        return dataclasses.replace(self, **changes)


@dataclass(frozen=True, eq=False)
class Call:
    """One `pallas_call`.

    Its arguments are the dynamic grid sizes, the scalar prefetch arrays and the inputs. Its body takes
    refs for the scalar prefetch arrays, the inputs, the outputs and the scratch. In the body,
    `pl.program_id(n)` is axis `n` of `grid`, even where the user's call was batched or named its axes.
    """

    name: str
    location: Location | None
    grid: tuple[int | None, ...]  # None where the size is an argument
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    body: Callable[..., None]
    prefetch: tuple[Operand, ...] = ()  # each is whole
    scratch: tuple[Any, ...] = ()  # as for scratch_shapes; each has .shape, .dtype and .memory_space
    aliases: tuple[tuple[int, int], ...] = ()  # (index in prefetch + inputs, index in outputs)
    compiler_params: Any = None
    options: Mapping[str, Any] = field(default_factory=dict)  # more keywords for pl.pallas_call
    # JAX code around the call, where a repair changed the shapes or dtypes of its arguments and results.
    before: Arrays | None = None
    after: Arrays | None = None
    rewrites: tuple[Rewrite, ...] = ()
    original: Equation | None = None  # the user's own equation, for as long as nothing has changed
    interface: tuple[Sequence[Aval], Sequence[Aval]] | None = None  # of the user's arguments and results
    is_derived: bool = False  # whether we wrote it, and not the user
    guards: frozenset[Rewrite] = frozenset()  # the rewrites without which it would compile too

    @property
    def operands(self) -> tuple[Operand, ...]:
        """The operands in the order of the body's refs, which end with the scratch."""
        return (*self.prefetch, *self.inputs, *self.outputs)

    @property
    def ref_names(self) -> list[str]:
        names = pallas.ref_names_of(self.original or self.equation)[len(self.operands) :]
        return [*(operand.name for operand in self.operands), *names]

    @property
    def first_output(self) -> int:
        return len(self.prefetch) + len(self.inputs)

    @property
    def blocked(self) -> range:
        """The numbers of the refs that have an index map: the inputs and the outputs."""
        return range(len(self.prefetch), len(self.operands))

    @property
    def unblocked(self) -> list[int]:
        """The numbers of the scalar prefetch arrays and of the scratch."""
        return [ref for ref in range(len(self.operands) + len(self.scratch)) if ref not in self.blocked]

    @property
    def donors(self) -> dict[int, int]:
        """Map the ref of each aliased output to that of its input."""
        return {self.first_output + result: source for source, result in self.aliases}

    def is_aliased(self, ref: int) -> bool:
        return ref in self.donors or ref in self.donors.values()

    @property
    def dynamic_axes(self) -> list[int]:
        return [axis for axis, size in enumerate(self.grid) if size is None]

    @property
    def static_grid(self) -> tuple[int, ...] | None:
        return None if self.dynamic_sizes else tuple(size or 0 for size in self.grid)

    @property
    def argument_types(self) -> list[jax.ShapeDtypeStruct]:
        """What the `pallas_call` itself takes, after `before`."""
        sizes = [jax.ShapeDtypeStruct((), np.int32)] * self.dynamic_sizes
        return [*sizes, *(operand.array for operand in (*self.prefetch, *self.inputs))]

    @property
    def dynamic_sizes(self) -> int:
        return self.grid.count(None)

    def replace(self, **changes: Any) -> "Call":
        changes.setdefault("original", None)
        new = dataclasses.replace(self, **changes)
        if (len(new.prefetch), len(new.inputs)) == (len(self.prefetch), len(self.inputs)):
            return new
        return dataclasses.replace(new, compiler_params=without_input_fusion(new.compiler_params))

    def replaying(self, rules: Rules) -> "Call":
        """Return the call whose body is this one's, with `rules` applied as `evaluate` applies them."""
        jaxpr = self.jaxpr
        return self.replace(body=lambda *body_refs: evaluate(jaxpr, body_refs, rules))

    def replacing(self, applies: Callable[[Equation], object], rule: Override) -> "Call":
        """Apply `rule` to the equations for which `applies` holds. Return this call itself if there are none."""
        return self.replaying(rules) if (rules := rules_where(self.jaxpr, applies, rule)) else self

    def with_operands(self, operands: Sequence[Operand], **changes: Any) -> "Call":
        """Replace the scalar prefetch arrays, the inputs and the outputs, one for one."""
        prefetch, inputs = operands[: len(self.prefetch)], operands[len(self.prefetch) : self.first_output]
        outputs = operands[self.first_output :]
        return self.replace(prefetch=tuple(prefetch), inputs=tuple(inputs), outputs=tuple(outputs), **changes)

    def with_traced(self, body: Callable[..., Any]) -> "Call":
        """Give the call a new body, which runs once. Later repairs replay its trace, on views if they like."""
        traced = self.replace(body=body)
        jaxpr = traced.jaxpr
        return traced._keeping_trace(body=lambda *body_refs: evaluate(jaxpr, body_refs))

    def around(self, before: Arrays | None = None, after: Arrays | None = None) -> "Call":
        """Add JAX code next to the call: `before(*arguments)` and `after(*results)` return new lists."""
        return self._keeping_trace(before=_chain(self.before, before), after=_chain(after, self.after))

    @property
    def bare(self) -> "Call":
        """The call without the code around it."""
        return self.replace(before=None, after=None, interface=None)

    def noting(self, what: str, why: str, location: Location | None = None, **more: Any) -> "Call":
        """List a repair. `more` sets the `argument` and `cost` of the `Rewrite`."""
        rewrite = Rewrite.at(location or self.location, what, why, **more)
        return self if rewrite in self.rewrites else self._keeping_trace(rewrites=(*self.rewrites, rewrite))

    def guarding(self, what: str, why: str, location: Location | None = None, **more: Any) -> "Call":
        """List a repair that only adds a safety check. Unlike other repairs, it starts no search for a faster form."""
        noted = self.noting(what, why, location, **more)
        return noted._keeping_trace(guards=self.guards.union(noted.rewrites[len(self.rewrites) :]))

    def _keeping_trace(self, **changes: Any) -> "Call":
        changed = dataclasses.replace(self, **changes)
        if "equation" in vars(self):
            vars(changed)["equation"] = self.equation
        return changed

    @functools.cached_property
    def equation(self) -> Equation:
        """This record, traced through `pl.pallas_call`."""
        if self.original is not None:
            mapping = self.original.params["grid_mapping"]
            if not mapping.vmapped_dims and not mapping.grid_names:
                return self.original
        with pallas.unchecked_variance():
            traced = jaxprs.trace(self._pallas_call, self.argument_types)
        return next(eqn for eqn in jaxprs.equations(traced) if eqn.primitive.name == "pallas_call")

    @property
    def jaxpr(self) -> OpenJaxpr:
        """The body, traced."""
        return self.equation.params["jaxpr"]

    def index_map_jaxpr(self, ref: int) -> Jaxpr:
        """The index map of the input or output that is ref number `ref` of the body, traced."""
        return self.traced_index_map(ref)[0]

    def traced_index_map(self, ref: int) -> tuple[Jaxpr, Callable[[Sequence[Any]], tuple[Any, ...]]]:
        """The same jaxpr, and the function that gives its flat results their structure."""
        return pallas.index_map_of(
            self.equation.params["grid_mapping"].block_mappings[ref - len(self.prefetch)]
        )

    def _pallas_call(self, *args: Any) -> Sequence[Any]:
        sizes = iter(args)
        layout = {
            "grid": tuple(next(sizes) if size is None else size for size in self.grid),
            "in_specs": [operand.spec for operand in self.inputs],
            "out_specs": [operand.spec for operand in self.outputs],
            "scratch_shapes": list(self.scratch),
        }
        if self.prefetch:
            layout = {"grid_spec": pltpu.PrefetchScalarGridSpec(len(self.prefetch), **layout)}

        def body(*refs: Ref) -> None:
            self.body(*refs)

        names = [*(operand.name for operand in self.operands), *["scratch"] * len(self.scratch)]
        body.__signature__ = getattr(self.body, "__signature__", None) or signature_with(names)  # type: ignore[attr-defined]
        return pl.pallas_call(
            body,
            out_shape=[operand.array for operand in self.outputs],
            input_output_aliases=dict(self.aliases),
            compiler_params=self.compiler_params,
            name=self.name,
            **layout,
            **self.options,
        )(*args[self.dynamic_sizes :])


def once_per_call(compute: Callable[..., T]) -> Callable[..., T]:
    """Cache `compute(call, *more)` for as long as the call lives. The result must not refer to the call."""
    known: weakref.WeakKeyDictionary[Call, dict[tuple[Any, ...], T]] = weakref.WeakKeyDictionary()

    @functools.wraps(compute)
    def cached(call: Call, *more: Any) -> T:
        if more not in (own := known.setdefault(call, {})):
            own[more] = compute(call, *more)
        return own[more]

    return cached


def without_input_fusion(params: Any) -> Any:
    """Drop `allow_input_fusion`, which has one entry for each input and so is wrong once the inputs change."""
    return params.replace(allow_input_fusion=None) if getattr(params, "allow_input_fusion", None) else params


def _chain(first: Arrays | None, second: Arrays | None) -> Arrays | None:
    if first is None or second is None:
        return first or second
    return lambda *arrays: second(*first(*arrays))


def signature_with(names: Sequence[str]) -> inspect.Signature:
    """Return a signature for a body. JAX, and so each error and report, names the refs after its parameters."""
    taken: list[str] = []
    for name in (re.sub(r"\W+", "_", name.removesuffix("]")) for name in names):
        numbered = (f"{name}_{number}" for number in range(2, len(names) + 2))
        options = (
            new if new.isidentifier() and not keyword.iskeyword(new) else f"_{new}"
            for new in (name, *numbered)
        )
        taken.append(next(new for new in options if new not in taken))
    return inspect.Signature([inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY) for name in taken])

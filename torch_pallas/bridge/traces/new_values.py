"""Find which result is the new value of each tensor in `mutates=`, and put those results first.

    return out, cache      becomes      return cache, out

An alias decides, and then the index in `mutates={"cache": 1}`. With neither, the choice must be the only one
possible: a guess would overwrite the caller's tensor with an output.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from torch_pallas._private import jaxprs
from torch_pallas.backends.dtypes import TO_JAX
from torch_pallas.bridge.keys import trees
from torch_pallas.bridge.keys.signature import Signature
from torch_pallas.bridge.keys.statics import Static
from torch_pallas.bridge.keys.trees import Tree
from torch_pallas.bridge.traces.tracing import Traced
from torch_pallas.errors import KernelError
from torch_pallas.ir import flow
from torch_pallas.ir.analyses.successors import updated_inputs


def arranged(signature: Signature, traced: Traced) -> Traced:
    """Return `traced` with the new values first. If one is missing, `check_results` will say so."""
    places = _Search(signature, traced).places() if signature.mutated else None
    if places is None or (places == list(range(len(places))) and not faults_of(signature, traced)):
        return traced
    order = (*places, *(n for n in range(len(traced.dtypes)) if n not in places))
    rest = _without(traced.results, (n in places for n in range(len(order))))
    if rest is None:
        others: tuple[Tree, ...] = ()
    else:
        others = rest.children if rest.kind in ("tuple", "list") else (rest,)
    new = [signature.arguments.get(name, (trees.NONE,))[0] for name in signature.definition.mutates]
    return replace(
        traced,
        program=traced.program.in_order(order),
        results=Tree("tuple", None, (*new, *others)),
        dtypes=tuple(traced.dtypes[n] for n in order),
        as_written=(traced, order),
    )


class _Search:
    """Matches mutated tensors to results. Tensors are numbered as operands, and results as returned leaves."""

    def __init__(self, signature: Signature, traced: Traced) -> None:
        self._signature, self._definition, self._results = signature, signature.definition, traced.results
        program = traced.program
        self._specs = [(tuple(aval.shape), dtype) for aval, dtype in zip(program.out_avals, traced.dtypes)]
        self._atoms, self._updates = jaxprs.opened(program.jaxpr).outvars, updated_inputs(program.jaxpr)
        self._reads = flow.propagate(program.jaxpr, [frozenset({n}) for n in range(len(program.in_avals))])
        self._may_be_first = not faults_of(signature, traced)
        self._paths = trees.leaf_paths(traced.results, "result")

    def places(self) -> list[int] | None:
        mutated, stated, found = self._signature.mutated, self._stated(), dict[int, int]()
        for tensor in mutated:
            aliased = [n for n in self._alike(tensor) if tensor in self._updates[n]]
            if tensor in stated and aliased and stated[tensor] not in aliased:
                raise self._contradiction(tensor, stated[tensor], aliased[0])
            if tensor in stated or aliased:
                found[tensor] = stated[tensor] if tensor in stated else self._one_of(tensor, aliased)
        free = {
            t: [n for n in self._candidates(t) if n not in found.values()] for t in mutated if t not in found
        }
        for tensor, results in free.items():
            rivals = [other for other in free if free[other] == results]
            if (place := self._without_alias(tensor, results, rivals)) is None:
                return None
            found[tensor] = place
        places = [found[tensor] for tensor in mutated]
        for tensor, place in zip(mutated, places):
            if places.count(place) > 1:
                raise self._ambiguity(tensor, self._alike(tensor))
        return places

    def _without_alias(self, tensor: int, results: Sequence[int], rivals: Sequence[int]) -> int | None:
        """`rivals` are the tensors, this one among them, that share these candidates."""
        firsts = [self._signature.mutated.index(rival) for rival in rivals]
        readers = [n for n in results if tensor in self._reads[n]]
        if self._may_be_first and set(firsts) <= set(results):
            is_crossed = any(
                rival not in self._reads[n] and self._reads[n] & set(rivals)
                for rival, n in zip(rivals, firsts)
            )
            if self._definition.is_from_format_1 or (len(results) == len(rivals) and not is_crossed):
                return firsts[rivals.index(tensor)]
        elif len(results) < len(rivals) or (len(results) == 1 and not readers):
            return None
        elif len(readers) == 1 and (len(results) == len(rivals) or self._definition.is_from_format_1):
            return readers[0]
        return self._one_of(tensor, results)

    def _alike(self, tensor: int) -> list[int]:
        return [n for n, spec in enumerate(self._specs) if spec == self._signature.specs[tensor]]

    def _candidates(self, tensor: int) -> list[int]:
        """A tensor of a pytree is looked for in the results that have that pytree's structure, if any do."""
        tree, own = next(pair for pair in self._signature.arguments.values() if tensor in pair[1])
        alike, paths = self._alike(tensor), trees.leaf_paths(tree)
        parts = (leaves for part, leaves in _parts(self._results) if trees.leaf_paths(part) == paths)
        return [n for leaves in parts if (n := leaves[own.index(tensor)]) in alike] or alike

    def _stated(self) -> dict[int, int]:
        """The results that `mutates={...}` names."""
        stated, results, definition = dict[int, int](), self._results, self._definition
        for name, key in zip(definition.mutates, definition.new_values):
            if key is None or name not in self._signature.arguments:
                continue
            tree, own = self._signature.arguments[name]
            is_all = key in (0, -1) and trees.leaf_paths(results) == trees.leaf_paths(tree)
            part, leaves = next(_parts(results)) if is_all else _entry(results, key) or (trees.NONE, range(0))
            specs = [self._specs[n] for n in leaves]
            if trees.leaf_paths(part) != trees.leaf_paths(tree) or specs != [
                self._signature.specs[t] for t in own
            ]:
                raise KernelError(
                    f"mutates says that result {key!r} of {definition.name} is the new value of `{name}`, but "
                    + ("its structure, shape or dtype differs." if leaves else "there is no such result."),
                    location=definition.location,
                    details=[f"it returned {', '.join(self._paths)}"],
                )
            stated.update(zip(own, leaves))
        return stated

    def _one_of(self, tensor: int, results: Sequence[int]) -> int:
        if any(self._atoms[n] is not self._atoms[results[0]] for n in results):
            raise self._ambiguity(tensor, results)
        return results[0]

    def _ambiguity(self, tensor: int, results: Sequence[int]) -> KernelError:
        name = next(name for name, (_, own) in self._signature.arguments.items() if tensor in own)
        return KernelError(
            f"{self._definition.name} updates `{self._signature.names[tensor]}` in place, and its new value could be "
            f"{' or '.join(f'`{self._paths[n]}`' for n in results)}.",
            location=self._definition.location,
            remedy=f'Say which with mutates={{"{name}": index}}, where the index or key is that of the result. An '
            "alias in input_output_aliases says so too.",
        )

    def _contradiction(self, tensor: int, stated: int, aliased: int) -> KernelError:
        return KernelError(
            f"mutates says that `{self._paths[stated]}` of {self._definition.name} is the new value of "
            f"`{self._signature.names[tensor]}`, but an alias says that `{self._paths[aliased]}` is.",
            location=self._definition.location,
            remedy="Name the aliased result, or drop the alias.",
        )


def _children(tree: Tree, start: int = 0) -> list[tuple[Tree, range]]:
    return [(child, range(start, start := start + len(trees.leaf_paths(child)))) for child in tree.children]


def _parts(tree: Tree, start: int = 0) -> Iterator[tuple[Tree, range]]:
    """Yield every subtree, with the numbers of its leaves."""
    yield tree, range(start, start + len(trees.leaf_paths(tree)))
    for child, leaves in _children(tree, start):
        yield from _parts(child, leaves.start)


def _entry(results: Tree, key: int | str) -> tuple[Tree, range] | None:
    """Return the result with this index, key or field name."""
    entries = _children(results) or [(results, range(results.kind == "leaf"))]
    if isinstance(key, int):
        return entries[key] if -len(entries) <= key < len(entries) else None
    paths, names = trees.leaf_paths(results), (f"[{key!r}]", f".{key}")
    named = (e for e in entries if e[1] and paths[e[1][0]].removesuffix(trees.leaf_paths(e[0])[0]) in names)
    return next(named, None)


def _without(tree: Tree, dropped: Iterator[bool]) -> Tree | None:
    """Leave some leaves out, and the containers that held only those. A record keeps the field, as None."""
    if tree.kind == "leaf":
        return None if next(dropped) else tree
    children = [_without(child, dropped) for child in tree.children]
    kept = tuple(child for child in children if child is not None)
    if len(kept) == len(children):
        return tree._replace(children=kept)
    if not kept:
        return None
    if tree.kind == "dict" and tree.context is not None:
        keys = tuple(key for key, child in zip(tree.context.value, children) if child is not None)
        return Tree("dict", Static(keys), kept)
    is_sequence = tree.kind in ("tuple", "list")
    return tree._replace(children=kept if is_sequence else tuple(child or trees.NONE for child in children))


def _entries(signature: Signature, results: Tree) -> tuple[Tree, ...]:
    """Split the function's result into one entry for each mutated argument, and then the rest."""
    names = signature.definition.mutates
    only = signature.arguments.get(names[0], (trees.NONE,))[0] if len(names) == 1 else None
    is_bare = only is not None and trees.leaf_paths(only) == trees.leaf_paths(results)
    return results.children if results.kind in ("tuple", "list") and not is_bare else (results,)


def returned_tree(signature: Signature, results: Tree) -> Tree:
    """Return the structure of what the caller gets."""
    if not signature.definition.mutates:
        return results
    rest = _entries(signature, results)[len(signature.definition.mutates) :]
    return trees.NONE if not rest else rest[0] if len(rest) == 1 else Tree("tuple", None, rest)


def faults_of(signature: Signature, traced: Traced) -> list[str]:
    """Return why the first results cannot be the new values."""
    definition = signature.definition
    entries = _entries(signature, traced.results)
    expected = [
        trees.leaf_paths(signature.arguments.get(name, (trees.NONE,))[0]) for name in definition.mutates
    ]
    faults = []
    if expected != [trees.leaf_paths(entry) for entry in entries[: len(expected)]]:
        faults.append(f"it returned {', '.join(trees.leaf_paths(traced.results, 'result'))}")
    for position, aval, dtype in zip(
        () if faults else signature.mutated, traced.program.out_avals, traced.dtypes
    ):
        spec = signature.specs[position]
        if (tuple(aval.shape), dtype) != spec:
            new, old = f"{TO_JAX[dtype]}{list(aval.shape)}", f"{TO_JAX[spec.dtype]}{list(spec.shape)}"
            faults.append(f"`{signature.names[position]}` is {old} and its new value is {new}")
    return faults


def check_results(signature: Signature, traced: Traced) -> None:
    definition = signature.definition
    if definition.mutates and (faults := faults_of(signature, traced)):
        raise KernelError(
            f"{definition.name} must return the new values of {', '.join(definition.mutates)} first, in that order.",
            location=definition.location,
            details=faults,
            remedy="Each new value has its argument's structure, shape and dtype. It may come later if it is aliased "
            'to the argument, is the only result of that shape, or is named, as in mutates={"state": 1}.',
        )

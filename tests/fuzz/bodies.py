"""Random kernel bodies, as source text that knows how to get smaller.

Every access is in bounds for any grid, and nothing reads memory before it is written, so each body has one meaning.
"""

import textwrap
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Code:
    text: str  # with {0}, {1} and so on for its parts
    parts: tuple["Code", ...] = ()
    instead: tuple["int | Code", ...] = ()  # what may stand in its place: a part, or other code

    def __str__(self):
        return self.text.format(*self.parts)

    def smaller(self):
        for other in self.instead:
            yield self.parts[other] if isinstance(other, int) else other
        for position, part in enumerate(self.parts):
            for other in part.smaller():
                yield replace(self, parts=(*self.parts[:position], other, *self.parts[position + 1 :]))


@dataclass(frozen=True)
class Block(Code):
    """Statements, indented."""

    def __str__(self):
        return textwrap.indent("\n".join(map(str, self.parts)) or "pass", "    ")

    def smaller(self):
        for position in range(len(self.parts)):
            yield replace(self, parts=self.parts[:position] + self.parts[position + 1 :])
        yield from super().smaller()


@dataclass(frozen=True)
class Ref:
    name: str
    rows: int
    is_ragged: bool = False  # then its last block holds padding, which no result may depend on


@dataclass
class Writer:
    rng: object
    inputs: list[Ref]
    outputs: list[Ref]  # scratch too
    width: int
    rank: int  # of the grid
    is_integer: bool
    has_halves: bool  # 16-bit floats, which may round to either side of a kink
    counters: tuple[str, ...] = ()

    def block(self, count, depth=0):
        return Block("", tuple(self.statement(depth) for _ in range(count)))

    def statement(self, depth):
        rng = self.rng
        if depth < 2 and rng.random() < (0.4, 0.15)[depth]:
            return self.control(depth)
        target = rng.choice(self.outputs)
        shape = self.shape_in(target)
        place, value = self.access(target, shape), self.value(shape)
        others = [ref for ref in self.outputs if self.fits(ref, shape)]
        stored = f"{{1}}.astype({target.name}.dtype)"
        store = Code(f"{{0}} = {stored}", (place, value))
        if not target.is_ragged and rng.random() < 0.15:
            other = rng.choice(others)
            text = f"old = {{0}}\n{{0}} = {stored}\n{{2}} = old.astype({other.name}.dtype)"
            return Code(text, (place, value, self.access(other, shape)), (store,))
        return store if rng.random() < 0.5 else Code(f"{{0}} += {stored}", (place, value), (store,))

    def result(self, output):
        """A last statement, so that an input and the scratch reach an output."""
        shape, inner = self.shape_in(output), replace(self, outputs=self.inputs)
        terms = [inner.load(shape)]
        terms += [
            replace(self, inputs=[ref], outputs=[ref]).load(shape)
            for ref in self.outputs
            if "scratch" in ref.name
        ]
        value = terms[0] if len(terms) == 1 else Code("({0} + {1})", tuple(terms), (0, 1))
        return Code(f"{{0}} += {{1}}.astype({output.name}.dtype)", (self.access(output, shape), value))

    def control(self, depth):
        rng, counter = self.rng, f"k{depth}"
        kind = rng.choice(["when", "when", "cond", "for", "for", "while"])
        is_loop, steps = kind in ("for", "while"), rng.choice([Code("2"), Code("3"), self.number(3)])
        condition = self.condition()
        inner = replace(self, counters=(*self.counters, counter)) if is_loop else self
        body = inner.block(1, depth + 1)
        always = Code(f"def _({counter}=0):\n{{0}}\n_()", (body,))
        if kind == "when":
            return Code("@pl.when({0})\ndef _():\n{1}", (condition, body), (always,))
        if kind == "cond":
            text = "def yes():\n{1}\ndef no():\n{2}\nlax.cond({0}, yes, no)"
            return Code(text, (condition, body, inner.block(1, depth + 1)), (always,))
        if kind == "while":
            # The interpreter cannot read a ref in a loop's condition.
            text = f"def step({counter}):\n{{1}}\n    return {counter} + 1\nend = {{0}}\n"
            return Code(
                text + "lax.while_loop(lambda k: k < end, step, jnp.int32(0))", (steps, body), (always,)
            )
        text = f"def step({counter}, _):\n    {counter} = jnp.int32({counter})\n{{1}}\n"
        return Code(text + "lax.fori_loop(0, {0}, step, None)", (steps, body), (always,))

    def condition(self):
        options = [f"t[{self.rng.randrange(4)}] > 0", *(f"{counter} != 1" for counter in self.counters)]
        for axis in range(self.rank):
            options += [f"i{axis} == 0", f"i{axis} == n{axis} - 1", f"i{axis} % 2 == 1", f"i0 <= i{axis}"]
        options += [f"{ref.name}[0, 0].astype(F) > 0" for ref in self.inputs[:1]]
        return Code(self.rng.choice(options))

    def number(self, count):
        """An integer below `count` that is known only when the kernel runs."""
        ids = [f"i{axis}" for axis in range(self.rank)]
        source = self.rng.choice(
            [*ids, *ids, *self.counters, *self.counters, "t[1]", *(f"t[{i}]" for i in ids)]
        )
        shift = self.rng.randrange(count)
        spelling = self.rng.choice(["({} + {}) % {}", *["lax.rem({} + {}, jnp.int32({}))"] * 2])
        return Code(spelling.format(source, shift, count), instead=(Code("0"),))

    def shape_in(self, ref):
        rng = self.rng
        if ref.is_ragged:
            return ref.rows, self.width
        width = self.width if rng.random() < 0.75 else rng.randint(1, self.width)
        return rng.choice([(ref.rows, width), (rng.randint(1, ref.rows), width), (width,)])

    def fits(self, ref, shape):
        return not ref.is_ragged and (len(shape) == 1 or shape[0] <= ref.rows)

    def access(self, ref, shape):
        """Index `ref` down to `shape`, through up to two views."""
        rng, rows, width = self.rng, ref.rows, self.width
        need, views = shape[0] if len(shape) == 2 else 1, []
        for _ in range(0 if ref.is_ragged else rng.choice([0, 0, 0, 1, 1, 2])):
            fewer, narrower = (
                rng.randint(need, rows),
                rng.choice([width, width, rng.randint(shape[-1], width)]),
            )
            views.append(Code(".at[{0}, {1}]", (self.span(rows, fewer), self.span(width, narrower))))
            rows, width = fewer, narrower
        down, across = (
            self.span(rows, need) if len(shape) == 2 else self.point(rows),
            self.span(width, shape[-1]),
        )
        last = Code(".at[{0}][{1}]" if rng.random() < 0.15 else "[{0}, {1}]", (down, across))
        if len(shape) == 2 and last.text.startswith(".at"):
            last = replace(last, text=".at[{0}][:, {1}]")
        direct = Code(f"{ref.name}[{f':{need}' if len(shape) == 2 else 0}, :{shape[-1]}]")
        text = ref.name + "".join(f"{{{position}}}" for position in range(len(views) + 1))
        return Code(text, (*views, last), (direct,))

    def span(self, size, length):
        rng = self.rng
        if size == length:
            return Code(":")
        start, first = rng.randint(0, size - length), (Code(f":{length}"),)
        options = [
            Code(f"{start}:{start + length}", instead=first),
            Code(f"{start - size}:{start + length - size or ''}", instead=first),
            Code(f"pl.ds({start}, {length})", instead=first),
            Code(f"pl.ds({{0}}, {length})", (self.number(size - length + 1),), first),
        ]
        if 1 < length <= size // 2:
            options.append(Code(f"{(odd := rng.randrange(2))}:{odd + 2 * length - 1}:2", instead=first))
        return rng.choice(options)

    def point(self, size):
        index, zero = self.rng.randrange(size), (Code("0"),)
        dynamic = self.number(size)
        options = [Code(str(index), instead=zero), *[Code(str(index - size), instead=zero)] * 2, dynamic]
        return self.rng.choice([*options, Code(f"{{0}} - {size}", (dynamic,), (0,))])

    def load(self, shape):
        rng = self.rng
        ref = rng.choice(self.inputs if rng.random() < 0.7 else self.outputs)
        if self.fits(ref, shape):
            loaded = Code("{0}.astype(F)", (self.access(ref, shape),))
            # What feeds back into itself is kept small, so that rounding does not grow.
            return loaded if self.is_integer or ref in self.inputs else Code("jnp.tanh({0})", (loaded,), (0,))
        if ref.is_ragged and ref not in self.inputs:
            return self.load(shape)
        whole = f"masked_{ref.name}" if ref.is_ragged else f"{ref.name}[...].astype(F)"
        if len(shape) == 2 and shape[0] <= ref.rows:
            return Code(f"{whole}[:{shape[0]}, :{shape[1]}]")
        row = f"{whole}[{rng.randrange(ref.rows)}, :{shape[-1]}]"
        return Code(f"jnp.broadcast_to({row if self.is_integer else f'jnp.tanh({row})'}, {shape})")

    def value(self, shape, depth=0):
        rng, ones = self.rng, Code(f"jnp.ones({shape}, F)")
        if depth == 2 or rng.random() < (0.4, 0.8)[depth]:
            loaded = self.load(shape)
            return replace(loaded, instead=(ones, *loaded.instead))
        pairs = [
            "({0} + {1})",
            "({0} - {1})",
            f"jnp.where(lax.broadcasted_iota(jnp.int32, {shape}, 0) < 1, {{0}}, {{1}})",
        ]
        singles = [
            "(2 * {0})",
            "({0} + {0}.sum(-1, dtype=F, keepdims=True) * SMALL)",
            "jnp.cumsum({0} * SMALL, 0, F)",
        ]
        if self.is_integer:
            pairs.append("({0} * {1})")
        else:
            pairs += ["({0} * jnp.tanh({1}))"] * 2
            singles += ["jnp.sin({0})", "jax.nn.softmax({0}, -1)"]
            singles += (
                [] if self.has_halves else ["jnp.maximum({0}, 0.3)", "({0} - {0}.max(-1, keepdims=True))"]
            )
        first, kind = self.value(shape, depth + 1), rng.random()
        if kind < 0.45:
            return Code(rng.choice(pairs), (first, self.value(shape, depth + 1)), (0, 1))
        if kind < 0.55:
            parts = (self.value(shape, depth + 1), self.value(shape, depth + 1), self.condition())
            return Code("lax.cond({2}, lambda: {0}, lambda: {1})", parts, (0, 1))
        if kind < 0.62:
            term = replace(self, counters=(*self.counters, "jnp.int32(j)")).load(shape)
            text = "lax.fori_loop(0, 2, lambda j, total: total * SMALL + {1}, {0})"
            return Code(text, (first, term), (0,))
        if kind < 0.7 and len(shape) == 2 and not self.is_integer:
            text = "jnp.dot(jnp.tanh(jnp.dot({0}, {1}.T * SMALL, precision='highest')), {1}, precision='highest')"
            return Code(text, (first, self.load(shape)), (0, 1))
        return Code(rng.choice(singles), (first,), (0,))

"""Compute the left operand of a product the way round that it is needed, as in the gradient of attention's keys.

    exp(q @ k.T).T @ g          exp(k @ q.T) @ g

Tensor cores take a left operand straight from registers, but one that is transposed has to go through shared memory.
"""

from torch_pallas.backends.gpu.ttir.ops import Block, Op, Value, walk

_ELEMENTWISE = ("arith.", "math.", "tt.extern_elementwise", "tt.bitcast", "tt.splat", "tt.broadcast")


def turn_products(body: Block) -> None:
    for block in (body, *(region for op in walk(body) for region in op.regions)):
        dots = [op for op in block.ops if op.name == "tt.dot"]
        turned = [
            op
            for op in block.ops
            if op.name == "tt.trans" and any(d.operands[0] is op.results[0] for d in dots)
        ]
        chain = _chain(block, [op.operands[0] for op in turned if len(op.results[0].shape) == 2])
        if not any(op.name == "tt.dot" for op in chain):
            continue
        made, products = {op.results[0] for op in chain}, _made_from_products(chain)
        others = [op for op in walk(body) if op not in chain and op not in turned]
        used = {
            v for op in others for v in (*op.operands, *(y for region in op.regions for y in region.yields))
        }
        if products.isdisjoint(used):  # or a product would be made both ways round
            _rebuild(block, chain, made, turned)


def _chain(block: Block, ends: list[Value]) -> set[Op]:
    """The element-wise operations and the products that `ends` are made by, as far back as the products."""
    needed, chain = set(ends), set()
    for op in reversed(block.ops):
        if not needed.isdisjoint(op.results) and (op.name.startswith(_ELEMENTWISE) or op.name == "tt.dot"):
            chain.add(op)
            needed.update(v for v in op.operands[2 * (op.name == "tt.dot") :] if len(v.shape) == 2)
    return chain


def _made_from_products(chain: set[Op]) -> set[Value]:
    found: set[Value] = set()
    while more := {
        op.results[0] for op in chain if op.name == "tt.dot" or not found.isdisjoint(op.operands)
    }.difference(found):
        found |= more
    return found


def _rebuild(block: Block, chain: set[Op], made: set[Value], turned: list[Op]) -> None:
    """Add the transpose of each value of the chain. What is then unused is left for `pruned`."""
    old, block.ops = block.ops, []
    names: dict[Value, Value] = {}

    def like(op: Op, operands: list[Value], **attrs: object) -> Value:
        result = Value(op.results[0].shape[::-1], op.results[0].dtype, op.results[0].span)
        result.op = Op(op.name, operands, [result], {**op.attrs, **attrs}, pure=True, location=op.location)
        block.ops.append(result.op)
        return result

    def flipped(value: Value) -> Value:
        op = value.op
        if len(value.shape) < 2 or value in names:
            return names.get(value, value)
        if op and op.name == "tt.trans":
            return op.operands[0]
        if op and op.name == "tt.expand_dims":
            return like(op, op.operands, axis=1 - op.attrs["axis"])
        if op and op.name.startswith(_ELEMENTWISE) and all(v.shape != value.shape for v in op.operands):
            return like(op, list(map(flipped, op.operands)))
        return like(Op("tt.trans", results=[value]), [value], order=(1, 0))

    for op in old:
        block.ops.append(op)
        if op in chain:
            operands = list(map(flipped, op.operands))
            names[op.results[0]] = like(
                op, [operands[1], operands[0], operands[2]] if op.name == "tt.dot" else operands
            )
        elif (
            op.name == "tt.dot"
            and (source := op.operands[0].op) in turned
            and source
            and source.operands[0] in made
        ):
            op.operands[0] = names[source.operands[0]]

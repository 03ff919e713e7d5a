"""Keep Triton's compile time near linear for a long, unrolled body.

For each access whose pointers are the result of an operation, Triton's coalescing pass walks all that is connected to
it, in time that is itself quadratic. It makes no walk for pointers that a loop carries. So each access of a long body
gets a loop of one turn, which Triton removes after that pass.
"""

from torch_pallas.backends.gpu.ttir.ops import I32, Block, Op, Value, walk

_MANY = 24  # accesses in one block


def with_accesses_shielded(body: Block) -> Block:
    is_access = lambda op: op.name in ("tt.load", "tt.store") and bool(op.operands[0].shape)
    for block in [body, *(region for op in walk(body) for region in op.regions)]:
        if sum(map(is_access, block.ops)) > _MANY:
            block.ops = [new for op in block.ops for new in (_in_a_loop(op) if is_access(op) else [op])]
    return body


def _constant(bits: int, like: Value) -> Op:
    op = Op("arith.constant", [], [like.like()], {"bits": bits}, pure=True)
    op.results[0].op = op
    return op


def _in_a_loop(access: Op) -> list[Op]:
    constants = [
        _constant(0, Value((), I32)),
        _constant(1, Value((), I32)),
        *(_constant(0, v) for v in access.results),
    ]
    zero, one, *blank = (op.results[0] for op in constants)
    pointers, *others = access.operands
    carried, loaded = [value.like() for value in (pointers, *blank)], [value.like() for value in blank]
    inner = Op(
        access.name, [carried[0], *others], loaded, access.attrs, pure=access.pure, location=access.location
    )
    region = Block([zero.like(), *carried], [inner], [carried[0], *loaded])
    results = [pointers.like(), *access.results]
    return [
        *constants,
        Op("scf.for", [zero, one, one, pointers, *blank], results, {"serial": False}, [region]),
    ]

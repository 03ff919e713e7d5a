"""Compile the two sides of a row, and count what each does."""

import functools
import math
import time

import jax
import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from triton.backends.compiler import GPUTarget

import torch_pallas as tp

from . import peers
from .floors import Launch, Side
from .rows import on_meta
from .tables import bytes_of, is_launch, parsed, tables_of


def ours(row):
    start, tensors = time.perf_counter(), tuple(map(on_meta, row.args))
    lowered = tp.lower(row.kernel, tensors, row.kwargs, target="sm90", backward=row.grad is not None)
    reports = lowered.compile().kernels
    seconds = time.perf_counter() - start
    return side_of(lowered.stablehlo, zip(lowered.payloads, reports, strict=True), row.args, seconds), lowered


def side_of(stablehlo, kernels, args, seconds):
    (_module, ops), tables = parsed(stablehlo), functools.cache(lambda: tables_of(stablehlo, args))
    calls, launches, around = [*filter(is_launch, ops)], [], []
    for n, (op, (payload, report)) in enumerate(zip(calls, kernels, strict=True)):
        options, size = payload.options, sum(map(bytes_of, {*op.operands, *op.results}))
        shape = math.prod(options["grid"]), options["num_warps"], options["num_stages"], report.on_chip_bytes
        launches.append(Launch(report.binary, *shape, size, lambda n=n: tables()[n]))

    def is_made(value):
        """Whether a view has to become an array of its own."""
        users = [use.owner.operation for use in value.uses]
        return any(
            is_launch(u) or u == ops[-1] or u.name.endswith("reshape") and is_made(u.result) for u in users
        )

    for op in ops[:-1]:
        name, written = op.name.removeprefix("stablehlo."), sum(map(bytes_of, op.results))
        if name in ("broadcast_in_dim", "transpose", "slice"):
            if is_made(op.result) and (name == "transpose" or bytes_of(op.operands[0]) != written):
                around.append((name, written + min(written, bytes_of(op.operands[0]))))
        elif name not in ("custom_call", "constant", "reshape"):
            spread = lambda value: getattr(value.owner, "name", "") == "stablehlo.broadcast_in_dim"
            read = sum(bytes_of(value) for value in op.operands if not spread(value))
            around.append((name, written + (written if name == "gather" else read)))
    made = sum(bytes_of(result) for op in calls for result in op.results)
    return Side(launches, around, max(made - sum(map(bytes_of, ops[-1].operands)), 0), seconds)


class TorchOperations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out, name = function(*args, **kwargs or {}), function.overloadpacket.__name__
        if not function.is_view and name != "empty":
            read = [] if name == "zeros_like" else [arg for arg in args if isinstance(arg, torch.Tensor)]
            self.seen.append((name, sum(tensor.nbytes for tensor in (*read, out))))
        return out


def theirs(row):
    peers.RECORDED, launches, seconds = [], [], 0
    given = [*row.args, *[row.grad] * (row.grad is not None)]
    tensors = list(map(on_meta, given))
    real = {
        id(meta): arg.numpy().ravel() for meta, arg in zip(tensors, given) if isinstance(arg, torch.Tensor)
    }
    with TorchOperations() as in_torch:
        results = jax.tree.leaves(row.peer(*tensors))
    recorded, peers.RECORDED = peers.RECORDED, None
    for kernel, programs, args, warps, stages, constants in recorded:
        names = {torch.bfloat16: "*bf16", torch.float32: "*fp32", torch.int32: "*i32"}
        signature = {name: names[arg.dtype] for name, arg in zip(kernel.arg_names, args)}
        aligned = {(n,): [["tt.divisibility", 16]] for n in range(len(args))}
        source = triton.compiler.ASTSource(
            kernel, signature | dict.fromkeys(constants, "constexpr"), constants, aligned
        )
        start = time.perf_counter()
        made = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": warps, "num_stages": stages})
        seconds += time.perf_counter() - start
        tables = {n: real[id(arg)] for n, arg in enumerate(args) if id(arg) in real}
        size = sum({id(arg): arg.nbytes for arg in args}.values())
        launches.append(
            Launch(made.kernel, programs, warps, stages, made.metadata.shared, size, lambda t=tables: t)
        )
    touched = {id(arg): arg for _, _, args, *_ in recorded for arg in args if arg._base is None}
    temporary = sum(arg.nbytes for key, arg in touched.items() if key not in map(id, (*tensors, *results)))
    return Side(launches, in_torch.seen, temporary, seconds)

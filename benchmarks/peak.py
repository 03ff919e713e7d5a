"""The most multiply-adds that this machine's threads can make: loops of nothing else, on registers."""

import ctypes
import functools
from concurrent.futures import ThreadPoolExecutor

import torch
from llvmlite import binding as llvm
from timing import best_times

from torch_pallas.backends.cpu.processor import host

TURNS, CHAINS = 2**21, 12


@functools.cache
def peak_flops(dtype):
    processor = host()
    pairs = dtype == torch.bfloat16 and processor.has("avx512bf16")
    if processor.is_arm:
        steps = [f"fmla v{n}.4s, v30.4s, v31.4s" for n in range(2 * CHAINS)]
    else:
        name, kind = "vdpbf16ps" if pairs else "vfmadd231ps", "zmm" if processor.lanes == 16 else "ymm"
        steps = [f"{name} %{kind}14, %{kind}15, %{kind}{n}" for n in range(CHAINS)]
    text = f"""define void @spin() {{
      start: br label %turn
      turn: %n = phi i64 [0, %start], [%next, %turn]
      call void asm sideeffect "{";".join(steps)}", ""()
      %next = add i64 %n, 1
      %more = icmp ult i64 %next, {TURNS}
      br i1 %more, label %turn, label %end
      end: ret void
    }}"""
    llvm.initialize_native_target(), llvm.initialize_native_asmprinter(), llvm.initialize_native_asmparser()
    machine = llvm.Target.from_default_triple().create_target_machine(processor.name, processor.features)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(text), machine)
    spin, threads = ctypes.CFUNCTYPE(None)(engine.get_function_address("spin")), torch.get_num_threads()
    with ThreadPoolExecutor(threads) as pool:
        together = lambda: [job.result() for job in [pool.submit(spin) for _ in range(threads)]]
        seconds = best_times({"peak": together}, rounds=20, seconds=0)["peak"]
    return threads * TURNS * len(steps) * processor.lanes * 2 * (1 + pairs) / seconds

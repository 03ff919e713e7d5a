"""Native kernels with ragged edges, other dtypes and other operations, beside the best of eager torch and inductor."""

import functools

import cpu

measure = functools.partial(cpu.measure, other=True)

"""The same, for the jobs written in other ways."""

import functools

import gpu_floors

measure = functools.partial(gpu_floors.measure, other=True)

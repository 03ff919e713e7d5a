"""An interpreter of the PTX that Triton writes for sm80 and sm90.

`tp.simulate` runs the IR that goes into Triton. This runs what comes out, thread by thread, and so also shows
where Triton itself gets a payload wrong. Tensor cores work at full precision.
"""

from gpu.ptx.machine import run

__all__ = ["run"]

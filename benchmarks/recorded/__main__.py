"""Hold estimates against times, and rankings against winners, that were recorded on real chips.

    cd benchmarks && python -m recorded errors FOLDER
    cd benchmarks && python -m recorded rankings FOLDER

It needs jax 0.12.1, the last with `pallas.triton`. FOLDER holds other projects' kernels:

    git -C tokamax archive 783ea95 tokamax | tar x -C FOLDER
    git -C tokamax archive --prefix cddf527/ cddf527 "tokamax/_src/ops/linear_softmax_cross*" | tar x -C FOLDER
    git -C tpu-inference archive b8692ff01 tpu_inference/kernels/quantized_matmul | tar x -C FOLDER
    pip install --target FOLDER pydantic rich pyyaml msgpack tqdm jaxtyping "typeguard<3" immutabledict absl-py
    pip install --target FOLDER --no-deps einshape qwix optax treescope flax

The second line is the loss kernel as it was timed. It has been rewritten since.
"""

import argparse
from pathlib import Path

import fresh  # noqa: F401 (sets the offline environment before torch is imported)

# isort: split
from timing import markdown

from . import errors, rankings, tokamax_times

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("table", choices=("errors", "rankings"))
parser.add_argument("folder", type=lambda text: Path(text).resolve())
parser.add_argument("--only", default="", help='rows whose names match, such as "v6e attention kernel"')
parser.add_argument(
    "--sample", type=int, help="problems for each row (default: 16 in both halves for errors, 4 for rankings)"
)
parser.add_argument(
    "--fitted", action="store_true", help="take the half of the times that the model was fitted to"
)
parser.add_argument("--salt", default="", help="draw other problems to rank")
options = parser.parse_args()
tokamax_times.prepare(options.folder)
if options.table == "errors":
    ratios = errors.ratios_of(options.folder, options.only, options.sample or 16, int(not options.fitted))
    print(markdown(errors.table_of(ratios)))
else:
    print(markdown(rankings.table_of(options.folder, options.sample or 4, options.salt, options.only)))

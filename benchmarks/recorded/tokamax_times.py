"""The times that openxla/tokamax (DeepMind, Apache 2.0) recorded on real chips, and its ops as kernels of ours.

A time is the median of five runs of the whole jitted op, on the device's own clock.
"""

import functools
import hashlib
import importlib
import importlib.util
import itertools
import json
import logging
import re
import statistics
import sys
import warnings
from dataclasses import dataclass
from unittest import mock

import jax
import numpy as np
import torch

import torch_pallas as tp

# The folder of each chip's times.
CHIPS = {
    "v5e": "tpu_v5_lite",
    "v5p": "tpu_v5",
    "v6e": "tpu_v6_lite",
    "v7x": "tpu7x",
    "sm90": "nvidia_h100_80gb_hbm3",
    "sm100": "nvidia_b200",
}
LOSS = "linear_softmax_cross_entropy_loss"
# For each op: its package, its plain class, and the module and class of its kernel for TPUs and for GPUs.
OPS = {
    "attention": (
        "attention",
        "DotProductAttention",
        "pallas_mosaic_tpu.PallasMosaicTpuFlashAttention",
        "pallas_triton.PallasTritonFlashAttention",
    ),
    "attention_vjp": (
        "attention",
        "DotProductAttentionVjp",
        "pallas_mosaic_tpu_vjp.PallasMosaicTpuFlashAttentionVjp",
        "pallas_triton_vjp.PallasTritonFlashAttentionVjp",
    ),
    "ragged_dot": (
        "ragged_dot",
        "RaggedDot",
        "pallas_mosaic_tpu.PallasMosaicTpuRaggedDot",
        "pallas_triton.PallasTritonRaggedDot",
    ),
    "loss": (
        LOSS,
        "LinearSoftmaxCrossEntropyLoss",
        "pallas_mosaic_tpu.PallasMosaicTpuLinearSoftmaxCrossEntropyLoss",
        None,
    ),
    "loss_vjp": (
        LOSS,
        "LinearSoftmaxCrossEntropyLossVjp",
        "pallas_mosaic_tpu.PallasMosaicTpuLinearSoftmaxCrossEntropyLossVjp",
        None,
    ),
    "glu": ("gated_linear_unit", "GatedLinearUnit", None, "pallas_triton.PallasTritonGatedLinearUnit"),
    "norm": ("normalization", "Normalization", None, "pallas_triton.PallasTritonNormalization"),
    "norm_vjp": ("normalization", "NormalizationVjp", None, "pallas_triton_vjp.PallasTritonNormalizationVjp"),
}


@dataclass(frozen=True)
class Point:
    chip: str
    op: str
    form: str  # "kernel" or "xla"
    path: str  # of the op's class, under tokamax._src.ops
    problem: str  # the arguments, as JSON
    config: str  # as JSON
    seconds: float

    @property
    def row(self):
        return f"{self.chip} {self.op} {self.form}"


def half_of(problem):
    """The model's constants were fitted to half 0."""
    return hashlib.sha1(problem.encode()).digest()[0] % 2


def points_of(sources, chip, op, form):
    """Return the fastest recorded config of each problem."""
    package, plain, *kernels = OPS[op]
    name = f"base.{plain}" if form == "xla" else kernels[chip.startswith("sm")]
    if name is None or (form == "kernel" and package == LOSS and not (sources / "cddf527").is_dir()):
        return {}
    stem = "_".join(re.findall("[A-Z][a-z]*", name.partition(".")[2])).lower()
    file = sources / "tokamax/data/autotuning" / CHIPS[chip] / f"{stem}.json"
    found = {}
    for problem, trials in (json.loads(file.read_text()) if file.exists() else {}).items():
        times = {
            config: statistics.median(trial["evaluation_times_ms"]) / 1e3 for config, trial in trials.items()
        }
        groups = json.loads(problem).get("group_sizes")
        # A later edit of the B200's keys put the number of rows where the number of groups was.
        if times and not (isinstance(groups, dict) and groups["num_groups"] == groups["total_size"] > 4096):
            best = min(times, key=times.get)
            found[problem] = Point(chip, op, form, f"{package}.{name}", problem, best, times[best])
    return found


def spread(problems, times, count):
    """Take one problem from each of `count` equal bands of measured time."""
    bands = (
        np.array_split(sorted(problems, key=times.get), min(count, len(problems)))
        if problems and count > 0
        else []
    )
    return [min(map(str, band), key=lambda text: hashlib.sha1(text.encode()).digest()) for band in bands]


def sample(sources, only, count):
    """The chips and ops take turns, so that a run that is cut short still covers them all."""
    queues = []
    for chip, op in itertools.product(CHIPS, OPS):
        kernel, xla = (
            points_of(sources, chip, op, form) if re.search(only, f"{chip} {op} {form}") else {}
            for form in ("kernel", "xla")
        )
        times = {problem: point.seconds for problem, point in (xla | kernel).items()}
        both = spread([problem for problem in kernel if problem in xla], times, count)
        queue = [[kernel[problem], xla[problem]] for problem in both]
        for side in (kernel, xla):
            rest = [problem for problem in side if problem not in both]
            queue += [[side[problem]] for problem in spread(rest, times, count - len(both))]
        queues.append(queue)
    return [
        point for turn in itertools.zip_longest(*queues, fillvalue=[]) for points in turn for point in points
    ]


def prepare(sources):
    """Make the ops importable without tokamax's own __init__.py or its profiler."""
    sys.path.append(str(sources))
    spec = importlib.util.spec_from_file_location("tokamax", sources / "tokamax/__init__.py")
    sys.modules["tokamax"] = importlib.util.module_from_spec(spec)
    sys.modules["tokamax._src.benchmarking"] = mock.MagicMock(BenchmarkData=dict, TimingMethod=str)
    for name in ("xprof", "xprof.cli", "xprof.cli.tools", "tensorboardX"):
        sys.modules[name] = mock.MagicMock()
    importlib.import_module("tokamax._src.config")
    importlib.import_module("absl.flags").FLAGS(["measured", "--tokamax_cross_compile"])
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")


@functools.cache
def op_at(path):
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(f"tokamax._src.ops.{module}"), name)()


@functools.cache
def loss_as_timed(sources):
    file = sources / "cddf527/tokamax/_src/ops" / LOSS / "pallas_mosaic_tpu_kernel.py"
    spec = importlib.util.spec_from_file_location("loss_as_timed", file)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def arguments_of(point):
    reader = importlib.import_module("tokamax._src.ops.op")._get_arg_spec_adapter(op_at(point.path))
    return dict(reader.validate_python(json.loads(point.problem)))


def function_of(sources, point):
    """Return the op as a function of arrays, and their shapes. Group sizes and masks are data, as when timed."""
    op, blocks = op_at(point.path), json.loads(point.config)
    leaves, tree = jax.tree.flatten(arguments_of(point))
    places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, (jax.ShapeDtypeStruct, np.ndarray))]
    if any(getattr(leaves[i], "vmap_axes", ()) for i in places):
        raise NotImplementedError("this script does not rebuild a vmap")

    def run(*arrays):
        given = dict(zip(places, arrays))
        named = tree.unflatten([given.get(i, leaf) for i, leaf in enumerate(leaves)])
        if point.form == "kernel" and point.op.startswith("loss"):
            first, way = (
                ((named["dout"], *named["residuals"]), "bwd") if point.op == "loss_vjp" else ((), "fwd")
            )
            kernel = getattr(loss_as_timed(sources), f"{LOSS}_{way}_pallas_mosaic_tpu")
            return kernel(
                *first, named["x"], named["labels"], named["w"], reduction=named["reduction"], **blocks
            )
        config = importlib.import_module("pydantic").TypeAdapter(op.config_cls).validate_json(point.config)
        result, residuals = op._fwd(**named, config=config)
        return tuple(jax.tree.leaves((result, residuals if named["return_residuals"] else None)))

    return run, [jax.ShapeDtypeStruct(leaves[i].shape, leaves[i].dtype) for i in places]


def lowered_of(sources, point, **options):
    run, shapes = function_of(sources, point)
    tensors = [
        torch.empty(shape.shape, dtype=getattr(torch, shape.dtype.name), device="meta") for shape in shapes
    ]
    if point.op == "ragged_dot":  # the sizes that were timed, as the one tensor that has values
        sizes = torch.tensor(np.asarray(arguments_of(point)["group_sizes"].value), dtype=torch.int32)
        tensors = [sizes if (t.shape, t.dtype) == (sizes.shape, sizes.dtype) else t for t in tensors]
    return tp.lower(tp.kernel(run, **options), tuple(tensors), target=point.chip)

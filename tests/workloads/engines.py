"""The three things that a sharded kernel runs on, behind one interface. Each mesh has the axes data and model."""

import os

import jax
import torch


class StandIns:
    """Plain CPU tensors, with a mesh that has no devices."""

    name, backend, device = "cpu", "aot_eager", "cpu"
    shape = {"data": 2, "model": 2}

    def __init__(self):
        self.mesh = jax.sharding.AbstractMesh((2, 2), ("data", "model"))

    def put(self, tensor, spec=None, grad=False):
        return tensor.clone().requires_grad_(grad)

    def whole(self, tensor):
        return tensor.detach()


class Spmd:
    """torch_xla on four CPU devices, with XLA_USE_SPMD set. They are out of order, as those of a HybridMesh are."""

    name, backend, device = "spmd", "openxla", "xla"
    shape = {"data": 2, "model": 2}

    def __init__(self):
        import torch_xla.distributed.spmd as xs

        self.mesh, self._mark = xs.Mesh([2, 0, 1, 3], (2, 2), ("data", "model")), xs.mark_sharding

    def put(self, tensor, spec=None, grad=False):
        moved = tensor.to("xla").requires_grad_(grad)
        if spec:
            self._mark(moved, self.mesh, spec)
        return moved

    def whole(self, tensor):
        import torch_xla

        torch_xla.sync()  # or else each .cpu() compiles a graph of its own
        return tensor.detach().cpu()


class Gloo:
    """DTensors, over as many processes as run this."""

    name, backend, device = "gloo", "aot_eager", "cpu"

    def __init__(self):
        from torch.distributed.device_mesh import init_device_mesh

        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        torch.distributed.init_process_group(
            "gloo", f"file://{os.environ['STORE']}", rank=rank, world_size=size
        )
        self.shape = {"data": 2, "model": size // 2}
        self.mesh = init_device_mesh("cpu", tuple(self.shape.values()), mesh_dim_names=tuple(self.shape))

    def put(self, tensor, spec=None, grad=False):
        from torch.distributed.tensor import Replicate, Shard, distribute_tensor

        entries = [entry if isinstance(entry, tuple) else (entry,) for entry in spec or ()]
        dimensions = {axis: dimension for dimension, axes in enumerate(entries) for axis in axes}
        placements = [Shard(dimensions[axis]) if axis in dimensions else Replicate() for axis in self.shape]
        return distribute_tensor(tensor.clone(), self.mesh, placements).requires_grad_(grad)

    def whole(self, tensor):
        return tensor.detach().full_tensor()


ENGINES = {engine.name: engine for engine in (StandIns, Spmd, Gloo)}

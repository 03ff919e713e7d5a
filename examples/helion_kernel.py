"""Write a kernel in Helion, which looks like PyTorch, and get a backward and every device from `tp.kernel`.

Helion's Pallas back end turns the kernel into a JAX function, its `jax_fn`. This needs `pip install helion`.
"""

import helion
import helion.language as hl
import torch

import torch_pallas as tp


@helion.kernel(backend="pallas", static_shapes=True, config=helion.Config(block_sizes=[128]))
def helion_rms_norm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(x)
    for rows in hl.tile(x.size(0)):
        block = x[rows, :]
        out[rows, :] = block * torch.rsqrt((block * block).mean(-1, keepdim=True) + 1e-6) * weight[None, :]
    return out


@tp.kernel
def rms_norm(x, weight):
    return helion_rms_norm.jax_fn(x, weight)


def main():
    x, weight = torch.randn(256, 512, requires_grad=True), torch.randn(512, requires_grad=True)
    reference = lambda x, weight: torch.nn.functional.rms_norm(x, [512], weight, 1e-6)
    tp.testing.assert_matches(rms_norm, reference, (x, weight), compile=False)
    print("The result and both gradients match torch's.")
    for target in ("v5e", "sm90"):
        lowered = tp.lower(rms_norm, (x, weight), target=target, backward=True)
        print(f"The backward for {target} is {', '.join(payload.name for payload in lowered.payloads)}.")


if __name__ == "__main__":
    main()

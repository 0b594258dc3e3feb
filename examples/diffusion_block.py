"""A diffusion transformer's block with SiTU, in plain PyTorch, and two lines that speed it up.

The block names no op of ours: the backend finds the kernels in what it computes.
"""

import argparse
import copy
import time

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def situ(gate: Tensor, up: Tensor) -> Tensor:
    return 4 * torch.tanh(gate / 4) * torch.sigmoid(gate) * (25 * torch.tanh(up / 25))


def modulated_norm(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + scale) + shift


class Block(nn.Module):
    def __init__(self, width: int = 768, heads: int = 12, hidden: int = 2048) -> None:
        super().__init__()
        self.heads = heads
        self.modulation = nn.Linear(width, 6 * width)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.gate_up = nn.Linear(width, 2 * hidden)
        self.down = nn.Linear(hidden, width)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        """`x` is `[batch, tokens, width]`, and `condition` is `[batch, width]`."""
        parts = self.modulation(F.silu(condition))[:, None].chunk(6, -1)
        qkv = self.qkv(modulated_norm(x, *parts[0:2]))
        q, k, v = qkv.unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        x = x + parts[2] * self.out(mixed)
        gate, up = self.gate_up(modulated_norm(x, *parts[3:5])).chunk(2, -1)
        return x + parts[5] * self.down(situ(gate, up))


def run(label: str, block: nn.Module, inputs: list[Tensor], expected: Tensor) -> None:
    result = block(*inputs)  # which compiles it
    start = time.perf_counter()
    for _ in range(3):
        block(*inputs)
    seconds = (time.perf_counter() - start) / 3
    error = (result - expected).norm() / (expected - inputs[0]).norm()
    print(f"{label}: {1e3 * seconds:.1f} ms, relative error {error:.1e}")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, default=1024)
    inputs = [torch.randn(1, parser.parse_args().tokens, 768), torch.randn(1, 768)]
    block = Block().eval()
    expected = block(*inputs)
    run("eager", block, inputs, expected)
    run("compiled", torch.compile(block, backend="cpuops"), inputs, expected)

    from torch_cpuops import quantize

    quantize(packed := copy.deepcopy(block))
    run("packed and compiled", torch.compile(packed, backend="cpuops"), inputs, expected)


if __name__ == "__main__":
    main()

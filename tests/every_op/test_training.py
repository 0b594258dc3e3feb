import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from tests.samples import Block
from tests.support import assert_near, assert_same_bits, run_python


def gradients(block, loss):
    return torch.autograd.grad(loss, [each for each in block.parameters() if each.requires_grad])


def test_gradient_checkpointing_changes_nothing():
    block, x = Block(), torch.randn(2, 20, 128)
    recomputed = checkpoint(block, x, use_reentrant=False)
    assert_same_bits(gradients(block, recomputed.sum()), gradients(block, block(x).sum()))


def test_gradients_under_autocast_follow_float32():
    block, x = Block(), torch.randn(2, 20, 128)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        out = block(x)
    assert out.dtype == torch.bfloat16
    results = (
        gradients(block, out.float().square().sum()),
        gradients(block, block(x).square().sum()),
    )
    for result, expected in zip(*results, strict=True):
        assert result.dtype == torch.float32
        assert (result - expected).norm() < 0.03 * expected.norm()


def train(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in batches:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()


def seeded_task():
    torch.manual_seed(0)
    return Block(), torch.randn(3, 4, 10, 128)


def distributed_worker(rank, folder):
    distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    block, batches = seeded_task()
    train(DistributedDataParallel(block), batches[:, 2 * rank : 2 * rank + 2])
    torch.save(dict(block.named_parameters()), f"{folder}/{rank}.pt")
    distributed.destroy_process_group()


@pytest.mark.slow
def test_two_processes_match_one(tmp_path):
    loopback = "lo0" if sys.platform == "darwin" else "lo"

    def launch(rank):
        call = f"distributed_worker({rank}, {str(tmp_path)!r})"
        code = f"from tests.every_op.test_training import distributed_worker; {call}"
        return run_python("-c", code, GLOO_SOCKET_IFNAME=loopback, OMP_NUM_THREADS="1")

    with ThreadPoolExecutor(2) as pool:
        for result in pool.map(launch, range(2)):
            assert result.returncode == 0, result.stderr
    (block, batches), (start, _) = seeded_task(), seeded_task()
    train(block, batches)
    for rank in range(2):
        for name, parameter in torch.load(tmp_path / f"{rank}.pt").items():
            moved = block.get_parameter(name) - start.get_parameter(name)
            assert (moved.abs().max() > 0) == block.get_parameter(name).requires_grad
            assert_near(parameter, block.get_parameter(name), 1e-6)

"""A model of every layer, compiled ahead of time and moved to a GPU."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torch_cpuops as cpuops
from tests.misuse.every_layer import EveryLayer

RUN_PACKAGE = """
import sys, torch, torch_cpuops
model = torch._inductor.aoti_load_package(sys.argv[1])
torch.ops.cpuops._log_jobs(True)
out = model(torch.load(sys.argv[2]))
torch.save((out, torch.ops.cpuops._log_jobs(False)), sys.argv[3])
"""
# The same generated code, which is compiled once and run once.
QUICKLY = {"aot_inductor.precompile_headers": False, "aot_inductor.compile_wrapper_opt_level": "O0"}


@pytest.mark.slow
def test_an_aot_inductor_package_runs_in_another_process(tmp_path):
    model, tokens = EveryLayer().eval(), torch.arange(50).reshape(2, 25)
    package, given, result = (tmp_path / name for name in ("model.pt2", "in.pt", "out.pt"))
    with torch.no_grad():
        torch.ops.cpuops._log_jobs(True)
        expected = model(tokens.flip(1))
        jobs = torch.ops.cpuops._log_jobs(False)
        exported = torch.export.export(model, (tokens,))
        torch._inductor.aoti_compile_and_package(
            exported, package_path=str(package), inductor_configs=QUICKLY
        )

    torch.save(tokens.flip(1), given)
    command = [sys.executable, "-c", RUN_PACKAGE, package, given, result]
    subprocess.run(command, check=True, cwd=Path(cpuops.__file__).parents[1])
    out, packaged_jobs = torch.load(result)
    torch.testing.assert_close(out, expected)
    assert len(packaged_jobs) == len(jobs) > 0, "the package must run the kernels"


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_tensors_fall_back_to_the_composites():
    def output_and_gradients(device):
        model = EveryLayer(activations="float").to(device)
        out = model(torch.arange(50, device=device).reshape(2, 25))
        assert out.device.type == device
        return [out, *torch.autograd.grad(out.sum(), list(model.parameters()))]

    on_gpu, on_cpu = output_and_gradients("cuda"), output_and_gradients("cpu")
    torch.testing.assert_close(on_gpu, on_cpu, rtol=1e-3, atol=1e-4, check_device=False)

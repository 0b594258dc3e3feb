import hypothesis
import pytest
import torch

import torch_cpuops as cpuops
from tests.support import using_isa

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=torch.ops.cpuops._supported_isas())
def isa(request):
    """Runs a test on each instruction set that this CPU has."""
    with using_isa(request.param):
        yield request.param


@pytest.fixture(params=[*torch.ops.cpuops._supported_isas(), "composite"])
def backend(request):
    """Runs a test on each instruction set, and on the composite."""
    with cpuops.disabled() if request.param == "composite" else using_isa(request.param):
        yield request.param


@pytest.fixture(params=[torch.float32, torch.bfloat16, torch.float16], ids=["f32", "bf16", "f16"])
def dtype(request):
    return request.param

import gc

import hypothesis
import pytest
import torch

import torch_cpuops as cpuops
from tests.support import BACKENDS, DTYPES, ISAS, using_isa

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=40,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What the imports make stays to the end, and every full collection would walk all of it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(10_000)  # tracing makes many objects that soon die by themselves
        gc.enable()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=ISAS)
def isa(request):
    """Runs a test on each instruction set that this CPU has."""
    with using_isa(request.param):
        yield request.param


@pytest.fixture(params=BACKENDS)
def backend(request):
    """Runs a test on each instruction set, and on the composite."""
    with cpuops.disabled() if request.param == "composite" else using_isa(request.param):
        yield request.param


@pytest.fixture(params=DTYPES.values(), ids=list(DTYPES))
def dtype(request):
    return request.param

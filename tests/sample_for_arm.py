"""A pytest plugin that cuts the tests to what an emulator can run, for .ci/check-arm.

Of a test's cases it keeps one for each NEON instruction set, and none for the others.
"""

import random

import hypothesis
import pytest

NEON = ("neon", "neon_dot")
TOO_LONG = (  # Most of them trace.
    "test_the_traced_composite",
    "test_the_layer_keeps_its_biases_and_options",
    "test_dequantize_gives_every_slice_the_columns",
    "test_opcheck_and_gradients",
    "test_op_and_its_backward",
    "test_packed_sequences_and_pools",
    "test_any_two_views_of_one_pool",
    "test_same_bits_through_24_layers[neon_dot",
)


@pytest.hookimpl(trylast=True)
def pytest_configure():
    hypothesis.settings.register_profile("few", hypothesis.settings(), max_examples=3)
    hypothesis.settings.load_profile("few")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    groups = {}
    for item in items:
        values = item.callspec.params if hasattr(item, "callspec") else {}
        isa = values.get("isa") or values.get("backend")
        if isa in (None, *NEON) and not item.name.startswith(TOO_LONG):
            groups.setdefault((item.nodeid.partition("[")[0], isa), []).append(item)
    kept = {random.Random(str(key)).choice(cases) for key, cases in groups.items()}
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]

"""The ops whose composites export to ONNX as they are."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ..._core.dispatch import disabled
from ..._core.library import ops
from ..._core.lowering import ONNX_FORMS
from ...activations import gelu, gelu_and_mul, silu_and_mul, situ_glu
from ...attention import decode_attention, encoder_attention
from ...delta_rule import step_from_ops
from ...norm import layer_norm, rms_norm
from ...widened import widened_linear


def _composite(function: Callable[..., Any], **arguments: Any) -> Any:
    with disabled():
        result = function(**arguments)
    return None if "out" in arguments else result


for _function in (silu_and_mul, situ_glu, gelu_and_mul, gelu):
    ONNX_FORMS[f"{_function.__name__}_out"] = partial(_composite, _function)
    ONNX_FORMS[_function.__name__] = partial(_composite, _function)
for _other in (rms_norm, layer_norm, decode_attention, encoder_attention, widened_linear):
    ONNX_FORMS[_other.__name__] = partial(_composite, _other)
ONNX_FORMS["delta_net_step"] = partial(step_from_ops, update=ops.gated_delta_rule_update.default)

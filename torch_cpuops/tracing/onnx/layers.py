"""The ops behind packed attention and recurrent layers, as calls of `packed_linear`."""

from torch import Tensor

from ..._core.library import ops
from ..._core.lowering import ONNX_FORMS
from ...packed import recurrence_from_ops


def _outputs(first: int, last: int, **arguments: object) -> Tensor:
    return ops.packed_linear.default(**arguments)[..., first:last].contiguous()


# The steps are unrolled, so the program takes one length.
ONNX_FORMS.update(packed_outputs=_outputs, packed_recurrence=recurrence_from_ops)

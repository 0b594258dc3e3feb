"""The axes along which each op may be split between ranks.

As in einsum, a letter or digit names an axis, and the tensors that have it are split together.
A dot, or no entry, means whole. A gradient has the axes of the tensor that it belongs to.
"""

from collections.abc import Callable
from typing import Any

Arguments = dict[str, Any]
Axes = dict[str, str]

WHOLE = "."
HEADS = "h"  # split only evenly, so that each value head stays with its key head


def _rows(arguments: Arguments) -> str:
    """All axes but the last. A backward op may have only the gradient to tell by."""
    tensor = arguments["x"] if "x" in arguments else arguments["grad"]
    return "".join(chr(ord("0") + axis) for axis in range(tensor.dim() - 1))


def _batch(arguments: Arguments) -> str:
    """Packed sequences and a pool's slots do not line up with the batch."""
    is_indirect = any(arguments.get(name) is not None for name in ("cu_seqlens", "state_indices"))
    return WHOLE if is_indirect else "b"


def _elementwise(arguments: Arguments) -> Axes:
    return dict.fromkeys(("x", "up", "out"), _rows(arguments) + "c")


def _by_row(arguments: Arguments) -> Axes:
    return dict.fromkeys(("x", "gate", "indices", "weights", "out"), _rows(arguments))


def _gated(arguments: Arguments) -> Axes:
    """Columns of `[gate | up]` in one tensor would part each gate from its partner."""
    return (_by_row if arguments["up"] is None else _elementwise)(arguments)


def _layer_norm(arguments: Arguments) -> Axes:
    """A scale or a shift is whole along the axes on which it broadcasts."""
    rows = _rows(arguments)
    axes = dict.fromkeys(("x", "residual", "out"), rows)
    for name in ("scale", "shift"):
        sizes = () if arguments[name] is None else arguments[name].shape[:-1]
        pairs = zip(rows[len(rows) - len(sizes) :], sizes, strict=True)
        axes[name] = "".join(WHOLE if size == 1 else axis for axis, size in pairs)
    return axes


def _delta_rule(arguments: Arguments) -> Axes:
    b = _batch(arguments)
    return {
        **dict.fromkeys(("q", "k", "v", "g", "beta", "out"), f"{b}.h"),
        **dict.fromkeys(("state", "initial_state", "final_state"), f"{b}h"),
    }


def _convolution(arguments: Arguments) -> Axes:
    names = ("x", "out", "state", "initial_state", "final_state")
    return {**dict.fromkeys(names, f"{_batch(arguments)}c"), "weight": "c", "bias": "c"}


def _recurrence(arguments: Arguments) -> Axes:
    b = "b" if arguments["batch_sizes"] is None else WHOLE
    states = ("hidden", "cell", "final_state", "final_cell")
    return {"x": f".{b}", "out": f".{b}", **dict.fromkeys(states, b)}


def _attention(_: Arguments) -> Axes:
    return {**dict.fromkeys(("q", "k", "v", "gate", "out"), "bh"), "starts": "b"}


def _encoder_attention(arguments: Arguments) -> Axes:
    """A mask is whole along the axes on which it broadcasts."""
    sizes = () if arguments["mask"] is None else arguments["mask"].shape
    mask = "".join(WHOLE if size == 1 else axis for axis, size in zip("bh", sizes, strict=False))
    return {**dict.fromkeys("qkv", "bh"), "mask": mask, "out": "b.h"}


_GATED = ("silu_and_mul", "situ_glu", "gelu_and_mul")
_PACKED = ("packed_linear", "packed_mlp", "packed_experts", "packed_outputs")

AXES: dict[str, Callable[[Arguments], Axes]] = {
    **{name + form: _gated for name in _GATED for form in ("", "_out", "_backward")},
    **{"gelu" + form: _elementwise for form in ("", "_out", "_backward")},
    **{name + form: _by_row for name in ("rms_norm", *_PACKED) for form in ("", "_backward")},
    **{"layer_norm" + form: _layer_norm for form in ("", "_backward")},
    **{"gated_delta_rule" + form: _delta_rule for form in ("", "_update", "_backward")},
    **{"causal_conv1d" + form: _convolution for form in ("", "_update", "_backward")},
    "packed_project": _by_row,
    **{"packed_recurrence" + form: _recurrence for form in ("", "_backward")},
    **{"decode_attention" + form: _attention for form in ("", "_backward")},
    **{"encoder_attention" + form: _encoder_attention for form in ("", "_backward")},
    # For a packed layer whose buffers `distribute_module` has replicated.
    **dict.fromkeys(("packed_embedding", "packed_unpack"), lambda _: {}),
}

"""The ops behind packed recurrent layers and attention."""

from tests.blocks import FORMATS, block_size
from tests.samples.entry import Op
from tests.samples.packed import blocks_of
from torch_cpuops import packed
from torch_cpuops.packed.matrices_module import packed_outputs
from torch_cpuops.packed.recurrence import packed_recurrence

_FORMATS = ["R8", *FORMATS]


def _width(draw, format):
    step = block_size(format)[0]
    small = {1: (1, 19, 150), 32: (32, 96)}.get(step, (step,))
    return draw.size(*small, large=max(step, 64), may_be_zero=False)


def _data(draw, format, outputs, inputs):
    return packed.pack(blocks_of(draw, format, outputs, inputs), format).data


def _outputs(draw):
    format, outputs = draw.option("format", *_FORMATS), draw.size(5, 150, large=600)
    inputs = _width(draw, format)
    return {
        "x": draw.floats(*draw.leading_axes(), inputs),
        "data": _data(draw, format, outputs, inputs),
        "format": format,
        "out_features": outputs,
        "first": outputs * draw.option("first", 1, 0, 2) // 3,
        "last": outputs * draw.option("last", 3, 2) // 3,
        "bias": draw.maybe("bias", draw.floats(outputs)),
        "activations": draw.option("activations", "float", "int8"),
    }


def _outputs_of(x, data, format, out_features, **options):
    return packed_outputs(x, packed.PackedMatrix(data, format, out_features), **options)


def _recurrence(draw):
    kind = draw.option("kind", "lstm", "gru", "projected")
    format, other = (draw.option(name, *_FORMATS) for name in ("format", "projection_format"))
    width = _width(draw, format)
    cells = _width(draw, other) if kind == "projected" else width
    gates = cells * (3 if kind == "gru" else 4)
    steps, batch, sizes = draw.tokens(1, 2, 3), draw.size(1, 3, 9, large=32), None
    if draw.switch("batch_sizes"):
        sizes = sorted((draw.randrange(batch + 1) for _ in range(steps)), reverse=True)
    return {
        "x": draw.floats(*([steps, batch] if sizes is None else [sum(sizes)]), gates),
        "hidden": draw.floats(batch, width),
        "cell": None if kind == "gru" else draw.floats(batch, cells),
        "data": _data(draw, format, gates, width),
        "format": format,
        "bias": draw.maybe("bias", draw.floats(gates)),
        "projection_data": _data(draw, other, width, cells) if kind == "projected" else None,
        "projection_format": other,
        "batch_sizes": sizes,
        "reverse": draw.switch("reverse"),
        "activations": draw.option("activations", "float", "int8"),
    }


_CHOSEN = {"format": "Q8_0", "bias": True}

OPS = [
    Op("packed_outputs", _outputs, _outputs_of, {"outputs": _CHOSEN}),
    Op("packed_recurrence", _recurrence, packed_recurrence, {"lstm": _CHOSEN | {"reverse": True}}),
]

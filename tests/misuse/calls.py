"""Random valid arguments for every raw op, by name."""

import itertools
import random

import torch

from torch_cpuops import pq2

ops = torch.ops.cpuops
FLOATS = (torch.float32, torch.bfloat16, torch.float16)
OP_NAMES = sorted(
    name.removeprefix("cpuops::")
    for name in torch._C._dispatch_get_all_op_names()
    if name.startswith("cpuops::") and not name.startswith("cpuops::_")
)


class Draw(random.Random):
    """A seeded source of sizes, options and tensors."""

    def __init__(self, seed):
        super().__init__(seed)
        self.generator = torch.Generator().manual_seed(self.getrandbits(32))

    def size(self, *usual):
        return 0 if self.random() < 0.04 else self.choice(usual)

    def leading_axes(self):
        return [self.size(1, 2, 3, 5) for _ in range(self.randrange(3))]

    def flag(self):
        return self.random() < 0.5

    def maybe(self, value):
        return value if self.flag() else None

    def floats(self, *shape, dtype=None, low=-1.0, high=1.0):
        values = torch.empty(shape).uniform_(low, high, generator=self.generator)
        return values.to(dtype or self.choice(FLOATS))

    def integers(self, values):
        return torch.as_tensor(values, dtype=self.choice([torch.int32, torch.int64]))

    def below(self, limit, *shape):
        return torch.randint(limit, shape, generator=self.generator)


def schema_of(name):
    return getattr(ops, name).default._schema


def written_names(name):
    return [argument.name for argument in schema_of(name).arguments if argument.is_write]


def valid_call(name, draw):
    """Keyword arguments that op `name` must accept."""
    forward = name.removesuffix("_backward")
    pool = _FAMILIES[forward.removesuffix("_out").removesuffix("_update")](draw, name)
    if name != forward:
        results = as_list(getattr(ops, forward)(**_pick(forward, pool)))
        for key, result in zip(["grad", "grad_final_state"], results, strict=False):
            pool[key] = draw.floats(*result.shape, dtype=result.dtype)
    return _pick(name, pool)


def as_list(results):
    return [] if results is None else [results] if torch.is_tensor(results) else list(results)


def map_tensors(function, value):
    return torch.utils._pytree.tree_map_only(torch.Tensor, function, value)


def run_on_copies(name, arguments):
    """All that a call returns and writes, leaving `arguments` as they were."""
    written = {key: arguments[key].clone() for key in written_names(name)}
    return [*as_list(getattr(ops, name)(**arguments | written)), *written.values()]


def _pick(name, pool):
    return {argument.name: pool[argument.name] for argument in schema_of(name).arguments}


def _activation(draw, name):
    shape, dtype = [*draw.leading_axes(), draw.size(1, 7, 32, 131)], draw.choice(FLOATS)
    up = draw.maybe(draw.floats(*shape, dtype=dtype))
    width = shape[-1] * (2 if up is None and name != "gelu_out" else 1)
    return {
        "x": draw.floats(*shape[:-1], width, dtype=dtype, low=-6, high=6),
        "up": up,
        "out": draw.floats(*shape, dtype=dtype),
        "swapped": draw.flag(),
        "beta": draw.uniform(1, 5),
        "linear_beta": draw.maybe(25.0),
        "approximate": draw.choice(["none", "tanh", "quick"]),
    }


def _sequences(draw):
    """Batch, tokens, the number of sequences, the number of slots, and their arguments."""
    batch = count = draw.size(1, 2, 3)
    tokens, cu_seqlens = draw.size(1, 2, 5, 19), None
    if draw.flag():
        lengths = [draw.randrange(7) for _ in range(count)]
        batch, tokens = 1, sum(lengths)
        cu_seqlens = draw.integers([0, *itertools.accumulate(lengths)])
    indices = draw.maybe(draw.integers(draw.sample(range(-1, count + 2), count)))
    options = {"cu_seqlens": cu_seqlens, "state_indices": indices}
    slots = count if indices is None else count + 2
    return batch, tokens, count, slots, {**options, "output_final_state": draw.flag()}


def _delta_rule(draw, name):
    batch, tokens, count, slots, options = _sequences(draw)
    key_heads, key_size, value_size = draw.choice([1, 2]), draw.choice([3, 16]), draw.size(5, 33)
    heads = key_heads * draw.choice([1, 2])
    state = (heads, key_size, value_size)
    return {
        "q": draw.floats(batch, tokens, key_heads, key_size),
        "k": draw.floats(batch, tokens, key_heads, key_size, low=-0.4, high=0.4),
        "v": draw.floats(batch, tokens, heads, value_size),
        "g": draw.floats(batch, tokens, heads, *draw.choice([[], [key_size]]), high=0),
        "beta": draw.floats(batch, tokens, heads, low=0),
        "initial_state": draw.maybe(draw.floats(count, *state, dtype=torch.float32)),
        "state": draw.floats(slots, *state, dtype=torch.float32),
        "scale": draw.maybe(0.5),
        "use_qk_l2norm_in_kernel": draw.flag(),
        **options,
    }


def _delta_net_step(draw, name):
    batch, features, taps = draw.size(1, 2, 3), draw.size(5, 37), draw.choice([1, 2, 4])
    key_heads, key_size, value_size = (
        draw.choice([1, 2]),
        draw.choice([3, 16]),
        draw.choice([5, 32]),
    )
    heads = key_heads * draw.choice([1, 2])
    channels = 2 * key_heads * key_size + heads * value_size
    return {
        "x": draw.floats(batch, 1, features),
        "qkv": draw.floats(batch, 1, channels),
        "z": draw.floats(batch, 1, heads * value_size),
        "conv_state": draw.floats(batch, channels, taps),
        "state": draw.floats(batch, heads, key_size, value_size, dtype=torch.float32),
        "conv_weight": draw.floats(channels, 1, taps),
        "a_weight": draw.floats(heads, features),
        "b_weight": draw.floats(heads, features),
        "A_log": draw.floats(heads),
        "dt_bias": draw.floats(heads),
        "norm_weight": draw.floats(value_size),
        "eps": 1e-3,
    }


def _conv(draw, name):
    batch, tokens, count, slots, options = _sequences(draw)
    channels, taps = draw.size(1, 6, 37), draw.choice([1, 2, 4, 5])
    return {
        "x": draw.floats(batch, channels, tokens),
        "weight": draw.floats(channels, taps),
        "bias": draw.maybe(draw.floats(channels)),
        "activation": draw.maybe("silu"),
        "initial_state": draw.maybe(draw.floats(count, channels, taps - 1)),
        "state": draw.floats(slots, channels, taps - 1 + draw.randrange(2)),
        **options,
    }


def _norm(draw, name):
    shape = [*draw.leading_axes(), draw.size(3, 32, 131)]
    return {
        "x": draw.floats(*shape),
        "weight": draw.floats(shape[-1]),
        "eps": 1e-3,
        "zero_centered": draw.flag(),
        "gate": draw.maybe(draw.floats(*shape)),
        "gate_activation": draw.choice(["silu", "sigmoid"]),
    }


def _widened(draw, name):
    outputs, inputs = draw.size(1, 17, 70), draw.size(3, 32, 131)
    return {
        "x": draw.floats(*draw.leading_axes(), inputs),
        "weight": draw.floats(outputs, inputs),
        "bias": draw.maybe(draw.floats(outputs)),
    }


def ternary_blocks(draw, outputs, inputs):
    return pq2.quantize((draw.below(3, outputs, inputs) - 1) / 8)


def _rotation(draw, features, prefix=""):
    signs = draw.maybe((2 * draw.below(2, features) - 1).to(torch.int8))
    block_size = 0 if signs is None else draw.choice([1, 32, 128])
    return {f"{prefix}signs": signs, f"{prefix}block_size": block_size}


def _matrix(draw, name):
    outputs, inputs = draw.size(1, 17, 70), draw.size(128, 256)
    blocks = ternary_blocks(draw, outputs, inputs)
    pool = {
        "x": draw.floats(*draw.leading_axes(), inputs),
        "blocks": blocks,
        "data": pq2.pack(blocks).data,
        "out_features": outputs,
        "bias": draw.maybe(draw.floats(outputs)),
        "activations": draw.choice(["int8", "float"]),
        "indices": draw.integers(
            draw.below(outputs, *draw.leading_axes()) if outputs else draw.below(1, 0)
        ),
        "num_embeddings": outputs,
        "dtype": draw.choice(FLOATS),
        **_rotation(draw, inputs),
    }
    if name == "pq2_project":
        pool["data"] = [pool["data"], pq2.pack(ternary_blocks(draw, 5, inputs)).data]
        pool["out_features"] = [outputs, 5]
        pool["bias"] = [pool["bias"], draw.maybe(draw.floats(5))]
    return pool


def _mlp(draw, name):
    inputs, hidden, outputs = draw.size(128, 256), draw.size(128, 256), draw.size(9, 70)
    pool = {
        "x": draw.floats(*draw.leading_axes(), inputs),
        "hidden_features": hidden,
        "out_features": outputs,
        "activation": draw.choice(["silu", "situ", "gelu_none", "gelu_tanh", "gelu_quick"]),
        "beta": 4.0,
        "linear_beta": draw.maybe(25.0),
        "activations": draw.choice(["int8", "float"]),
        **_rotation(draw, inputs),
        **_rotation(draw, hidden, "down_"),
    }
    shapes = {"gate": (hidden, inputs), "up": (hidden, inputs), "down": (outputs, hidden)}
    for part, shape in shapes.items():
        pool[f"{part}_data"] = pq2.pack(ternary_blocks(draw, *shape)).data
        pool[f"{part}_bias"] = draw.maybe(draw.floats(shape[0]))
    return pool


_FAMILIES = {
    **dict.fromkeys(["silu_and_mul", "situ_glu", "gelu_and_mul", "gelu"], _activation),
    **dict.fromkeys(["pq2_pack", "pq2_unpack", "pq2_gemm", "pq2_project"], _matrix),
    "pq2_embedding": _matrix,
    "pq2_mlp": _mlp,
    "gated_delta_rule": _delta_rule,
    "delta_net_step": _delta_net_step,
    "causal_conv1d": _conv,
    "rms_norm": _norm,
    "widened_linear": _widened,
}

"""Small random models, each built twice: as a GGUF file and as a dense transformers model.

This goes the converter's way, from transformers' weights to the file, and shares no code with
the loader.
"""

import itertools
import zlib
from dataclasses import dataclass

import gguf
import numpy as np
import torch
import transformers

from .encoders import FLOAT_TYPES, TYPE_IDS, encode_floats, encode_ternary, random_blocks, values_of
from .vocabulary import TOKENS, tokenizer_metadata
from .writer import Contents, RawTensor

HIDDEN, FFN, HEADS, KV_HEADS, HEAD_SIZE, KEY_HEADS = 256, 512, 4, 2, 64, 2
EXPERTS, ACTIVE_EXPERTS, EXPERT_FFN, SHARED_FFN = 5, 2, 512, 256
PROMPT = torch.tensor([[72, 101, 108, 3, 250, 32, 119, 111, 264, 17, 200, 45, 99, 131, 7, 258]])
LLAMA3_CONTEXT = 131072
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


@dataclass(frozen=True)
class Recipe:
    architecture: str = "qwen35"
    matrix_type: str | tuple[str, ...] = "PQ2_0"  # Several take turns.
    side_type: str = "F32"  # of `ssm_alpha` and `ssm_beta`
    embedding_type: str | None = None  # `matrix_type` unless given
    tied: bool = False
    yarn: bool = False
    rotation_block: int | None = None  # version 2 when tied, else version 1
    explicit_signs: bool = True
    grouped: bool = True
    value_heads: int = 6
    delta_head_size: int = 128
    binary: bool = False  # no zeros, so that Q1_0 can hold it
    biases: tuple[str, ...] = ()  # the projections that have one
    llama3_rope: bool = False
    attention_first: bool = False  # qwen35's layers in an order that no interval gives
    stack_types: tuple[str, str, str] = ("Q4_K", "Q4_K", "Q6_K")  # the experts' gate, up and down


class TinyModel:
    def __init__(self, recipe):
        self.recipe = recipe
        self.hybrid = recipe.architecture.startswith("qwen35")
        self.has_experts = recipe.architecture.endswith("moe")
        self.contents = Contents(self._metadata())
        self._state = {}
        self._rotated = []
        types = recipe.matrix_type
        self._matrix_types = itertools.cycle([types] if isinstance(types, str) else types)
        self._add_weights()
        if recipe.llama3_rope:
            self._add_llama3_factors()
        if recipe.rotation_block:
            self.contents.metadata |= self._rotation_metadata()

    def dense(self):
        """The same function as a stock float32 transformers model."""
        recipe = self.recipe
        shared = {
            "vocab_size": len(TOKENS),
            "hidden_size": HIDDEN,
            "intermediate_size": FFN,
            "num_hidden_layers": 2,
            "num_attention_heads": HEADS,
            "num_key_value_heads": KV_HEADS,
            "head_dim": HEAD_SIZE,
            "max_position_embeddings": 1024,
            "rms_norm_eps": 1e-5,
        }
        rope = {"rope_type": "default", "rope_theta": 5e4}
        if recipe.yarn:
            rope |= {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
        if recipe.llama3_rope:
            rope |= LLAMA3_ROPE
            shared["max_position_embeddings"] = LLAMA3_CONTEXT
        if self.has_experts:
            shared |= {
                "num_experts": EXPERTS,
                "num_experts_per_tok": ACTIVE_EXPERTS,
                "moe_intermediate_size": EXPERT_FFN,
                "experts_implementation": "eager",
            }
        if self.hybrid:
            config_class, model_class = (
                transformers.Qwen3_5TextConfig,
                transformers.Qwen3_5ForCausalLM,
            )
            if self.has_experts:
                shared["shared_expert_intermediate_size"] = SHARED_FFN
                config_class = transformers.Qwen3_5MoeTextConfig
                model_class = transformers.Qwen3_5MoeForCausalLM
            layer_types = ["linear_attention", "full_attention"]
            config = config_class(
                **shared,
                rope_parameters=rope | {"partial_rotary_factor": 0.5, "mrope_section": [6, 5, 5]},
                layer_types=layer_types[::-1] if recipe.attention_first else layer_types,
                linear_num_key_heads=KEY_HEADS,
                linear_num_value_heads=recipe.value_heads,
                linear_key_head_dim=recipe.delta_head_size,
                linear_value_head_dim=recipe.delta_head_size,
            )
            model = model_class(config)
        elif self.has_experts:
            config = transformers.Qwen3MoeConfig(
                **shared, rope_parameters=rope, norm_topk_prob=True
            )
            model = transformers.Qwen3MoeForCausalLM(config)
        elif recipe.architecture == "llama":
            config = transformers.LlamaConfig(**shared, rope_parameters=rope)
            model = transformers.LlamaForCausalLM(config)
            for name, module in model.named_modules():
                if f"{name}.bias" in self._state:
                    module.bias = torch.nn.Parameter(torch.empty(module.out_features))
        elif recipe.architecture == "qwen2":
            config = transformers.Qwen2Config(**shared, rope_parameters=rope)
            model = transformers.Qwen2ForCausalLM(config)
        else:
            config = transformers.Qwen3Config(**shared, rope_parameters=rope)
            model = transformers.Qwen3ForCausalLM(config)
        model.load_state_dict({name: torch.tensor(value) for name, value in self._state.items()})
        return model.eval()

    def _metadata(self):
        recipe = self.recipe
        keys = {
            "block_count": 2,
            "context_length": LLAMA3_CONTEXT if recipe.llama3_rope else 1024,
            "embedding_length": HIDDEN,
            "feed_forward_length": FFN,
            "attention.head_count": HEADS,
            "attention.head_count_kv": KV_HEADS,
            "attention.key_length": HEAD_SIZE,
            "attention.value_length": HEAD_SIZE,
            "attention.layer_norm_rms_epsilon": 1e-5,
            "rope.freq_base": 5e4,
        }
        if recipe.yarn:
            keys["rope.scaling.type"] = "yarn"
            keys["rope.scaling.factor"] = 4.0
            keys["rope.scaling.original_context_length"] = 256
        if self.has_experts:
            del keys["feed_forward_length"]
            keys |= {
                "expert_count": EXPERTS,
                "expert_used_count": ACTIVE_EXPERTS,
                "expert_feed_forward_length": EXPERT_FFN,
                "expert_shared_feed_forward_length": SHARED_FFN if self.hybrid else 0,
            }
        if self.hybrid:
            keys |= {
                "rope.dimension_count": HEAD_SIZE // 2,
                "rope.dimension_sections": [6, 5, 5, 0],
                "full_attention_interval": 2,
                "ssm.conv_kernel": 4,
                "ssm.state_size": recipe.delta_head_size,
                "ssm.group_count": KEY_HEADS,
                "ssm.time_step_rank": recipe.value_heads,
                "ssm.inner_size": recipe.value_heads * recipe.delta_head_size,
            }
        return {
            "general.architecture": recipe.architecture,
            **{f"{recipe.architecture}.{key}": value for key, value in keys.items()},
            **tokenizer_metadata(recipe.architecture.removesuffix("moe")),
        }

    def _rotation_metadata(self):
        recipe = self.recipe
        keys = {
            "version": 2 if recipe.tied else 1,
            "tied_output": recipe.tied,
            "block_size": recipe.rotation_block,
            "transform": "normalized-sylvester-walsh-hadamard",
            "axis": "input-last-dimension",
            "sign_mode": "explicit" if recipe.explicit_signs else "identity",
            "weight_names": [name for name in self._rotated if name != "token_embd.weight"],
            "inverse_weight_names": ["token_embd.weight"],
        }
        if self.hybrid and recipe.grouped:
            keys["gdn_v_grouped"] = True
        if recipe.explicit_signs:
            widths = list({self.contents.tensors[name].shape[1]: 0 for name in self._rotated})[::-1]
            keys["sign_widths"] = widths
            keys["sign_values"] = [int(sign) for width in widths for sign in self._signs(width)]
        return {f"prism.hadamard.{key}": value for key, value in keys.items()}

    def _add_weights(self):
        state, recipe = self._state, self.recipe
        embedding = self._matrix("token_embd", len(TOKENS), HIDDEN, recipe.embedding_type)
        state["model.embed_tokens.weight"] = embedding
        state["model.norm.weight"] = self._norm("output_norm", HIDDEN)
        state["lm_head.weight"] = (
            embedding if recipe.tied else self._matrix("output", len(TOKENS), HIDDEN)
        )
        mlp_norm = "post_attention_norm" if self.hybrid else "ffn_norm"
        for layer in range(2):
            block = f"blk.{layer}."
            mixer = (
                self._delta_net
                if self.hybrid and layer == recipe.attention_first
                else self._attention
            )
            weights = {
                "input_layernorm.weight": self._norm(block + "attn_norm", HIDDEN),
                **mixer(block),
                "post_attention_layernorm.weight": self._norm(block + mlp_norm, HIDDEN),
                **(self._mixture(block) if self.has_experts else self._mlp(block)),
            }
            state |= {f"model.layers.{layer}.{name}": value for name, value in weights.items()}

    def _mlp(self, block):
        return {
            **self._linear("mlp.gate_proj", block + "ffn_gate", FFN, HIDDEN),
            **self._linear("mlp.up_proj", block + "ffn_up", FFN, HIDDEN),
            **self._linear("mlp.down_proj", block + "ffn_down", HIDDEN, FFN),
        }

    def _mixture(self, block):
        def shapes(width):
            return {"gate": (width, HIDDEN), "up": (width, HIDDEN), "down": (HIDDEN, width)}

        gate, up, down = (
            self._stack(f"{block}ffn_{part}_exps", *shape, kind)
            for (part, shape), kind in zip(
                shapes(EXPERT_FFN).items(), self.recipe.stack_types, strict=True
            )
        )
        weights = {
            "gate.weight": self._floats(
                block + "ffn_gate_inp.weight", (EXPERTS, HIDDEN), -0.1, 0.1
            ),
            "experts.gate_up_proj": np.concatenate([gate, up], axis=1),
            "experts.down_proj": down,
        }
        if self.hybrid:
            vector = self._floats(block + "ffn_gate_inp_shexp.weight", (HIDDEN,), -0.1, 0.1)
            weights["shared_expert_gate.weight"] = vector[None]
            for part, shape in shapes(SHARED_FFN).items():
                matrix = self._matrix(f"{block}ffn_{part}_shexp", *shape, rotate=False)
                weights[f"shared_expert.{part}_proj.weight"] = matrix
        return {f"mlp.{name}": value for name, value in weights.items()}

    def _stack(self, name, rows, columns, type_name):
        values = self._matrix(name, EXPERTS * rows, columns, type_name, rotate=False)
        self.contents.tensors[f"{name}.weight"].shape = (EXPERTS, rows, columns)
        return values.reshape(EXPERTS, rows, columns)

    def _attention(self, block):
        width, kv_width = HEADS * HEAD_SIZE, KV_HEADS * HEAD_SIZE
        query_rows = 2 * width if self.hybrid else width
        weights = {
            **self._linear("self_attn.q_proj", block + "attn_q", query_rows, HIDDEN),
            **self._linear("self_attn.k_proj", block + "attn_k", kv_width, HIDDEN),
            **self._linear("self_attn.v_proj", block + "attn_v", kv_width, HIDDEN),
            **self._linear("self_attn.o_proj", block + "attn_output", HIDDEN, width),
        }
        if self.recipe.architecture in ("llama", "qwen2"):
            return weights
        return weights | {
            "self_attn.q_norm.weight": self._norm(block + "attn_q_norm", HEAD_SIZE),
            "self_attn.k_norm.weight": self._norm(block + "attn_k_norm", HEAD_SIZE),
        }

    def _linear(self, module, name, rows, columns):
        weights = {f"{module}.weight": self._matrix(name, rows, columns)}
        if name.endswith(self.recipe.biases):
            weights[f"{module}.bias"] = self._floats(f"{name}.bias", (rows,), -0.5, 0.5)
        if self.recipe.architecture != "llama" or not name.endswith(("attn_q", "attn_k")):
            return weights
        in_head = [*range(0, HEAD_SIZE, 2), *range(1, HEAD_SIZE, 2)]
        order = [first + row for first in range(0, rows, HEAD_SIZE) for row in in_head]
        return {key: values[order] for key, values in weights.items()}

    def _add_llama3_factors(self):
        plain = 5e4 ** (-np.arange(0, HEAD_SIZE, 2) / HEAD_SIZE)
        factors = plain / self.dense().model.rotary_emb.inv_freq.numpy()
        self.contents.tensors["rope_freqs.weight"] = RawTensor.of_floats(factors)

    def _delta_net(self, block):
        recipe = self.recipe
        count, size = recipe.value_heads, recipe.delta_head_size
        repeats = count // KEY_HEADS
        # Where the file keeps each of transformers' heads, features and conv channels.
        heads = np.array([(g % repeats) * KEY_HEADS + g // repeats for g in range(count)])
        features = (heads[:, None] * size + np.arange(size)).ravel()
        qk_width = 2 * KEY_HEADS * size
        channels = np.concatenate([np.arange(qk_width), qk_width + features])

        def side(name):
            return self._matrix(block + name, count, HIDDEN, recipe.side_type, rotate=False)[heads]

        out = self._matrix(block + "ssm_out", HIDDEN, count * size)
        conv = self._floats(block + "ssm_conv1d.weight", (len(channels), 4), -0.8, 0.8)
        weights = {
            "in_proj_qkv.weight": self._matrix(block + "attn_qkv", len(channels), HIDDEN)[channels],
            "in_proj_z.weight": self._matrix(block + "attn_gate", count * size, HIDDEN)[features],
            "in_proj_a.weight": side("ssm_alpha"),
            "in_proj_b.weight": side("ssm_beta"),
            "conv1d.weight": conv[channels, None],
            "dt_bias": self._floats(block + "ssm_dt.bias", (count,), -2, 1)[heads],
            "A_log": np.log(-self._floats(block + "ssm_a", (count,), -1, -0.05))[heads],
            "norm.weight": self._floats(block + "ssm_norm.weight", (size,), 0.5, 1.5),
            "out_proj.weight": out
            if recipe.rotation_block and recipe.grouped
            else out[:, features],
        }
        return {f"linear_attn.{name}": value for name, value in weights.items()}

    def _norm(self, name, size):
        stored = self._floats(f"{name}.weight", (size,), 0.5, 1.5)
        return stored - 1 if self.hybrid else stored

    def _floats(self, name, shape, low, high):
        values = _generator(name).uniform(low, high, shape).astype(np.float32)
        self.contents.tensors[name] = RawTensor.of_floats(values)
        return values

    def _matrix(self, name, rows, columns, type_name=None, rotate=True):
        """Stores a random matrix, and returns its dense equivalent in the file's order."""
        name, type_name = f"{name}.weight", type_name or next(self._matrix_types)
        if type_name in TYPE_IDS:
            type_id = TYPE_IDS[type_name]
            data, values = self._from_codes(_generator(name), rows, columns, type_name)
        else:
            type_id = gguf.GGMLQuantizationType[type_name]
            data, values = random_blocks(_generator(name), rows, columns, type_name)
        self.contents.tensors[name] = RawTensor((rows, columns), type_id, data)
        if not (rotate and self.recipe.rotation_block):
            return values
        self._rotated.append(name)
        runs = values.reshape(-1, self.recipe.rotation_block)
        rotated = (runs @ _hadamard(self.recipe.rotation_block)).reshape(rows, columns)
        return (rotated * self._signs(columns)).astype(np.float32)

    def _from_codes(self, generator, rows, columns, type_name):
        choices = np.array((0, 2) if self.recipe.binary else (0, 1, 2), np.uint8)
        codes = choices[generator.randint(len(choices), size=(rows, columns))]
        # One scale to 256 weights where possible, so that TQ1_0 and TQ2_0 can hold it too.
        span = 1 if columns % 256 else 2
        scales = generator.uniform(0.7, 1.5, (rows, columns // 128 // span)) / columns**0.5
        scales = scales.astype(np.float16).repeat(span, axis=1)
        values = values_of(codes, scales)
        if type_name in FLOAT_TYPES:
            return encode_floats(values * generator.uniform(0.5, 1.5, columns), type_name)
        return encode_ternary(codes, scales, type_name), values

    def _signs(self, width):
        if not self.recipe.explicit_signs:
            return np.ones(width)
        return _generator(f"signs {width}").randint(2, size=width) * 2 - 1


def _generator(name):
    # RandomState's stream is frozen, so the recorded logits outlive NumPy's releases.
    return np.random.RandomState(zlib.crc32(name.encode()))


def _hadamard(size):
    matrix = np.ones((1, 1))
    while len(matrix) < size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return matrix / size**0.5

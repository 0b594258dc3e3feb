"""Finds a model's table, and proves that the file would describe that same model."""

import copy
import dataclasses
import math
import re
from itertools import filterfalse, product
from typing import Any

from torch import nn

from ..._core.text import quoted
from ...packed import PackedExperts, kind_of_packed
from ..architectures import ARCHITECTURES, Architecture
from ..empty import meta_model
from ..extras import import_extra
from ..rope import head_size
from .sources import Layer

# They concern training, generation or the tokenizer, or tensors or other fields say the same.
_IDLE_FIELDS = re.compile(
    r".*(dropout|pdrop|_token_id).*|use_cache|initializer_range|pretraining_tp|tie_word_embeddings"
    r"|output_router_logits|router_aux_loss_coef|router_jitter_noise|max_window_layers"
    r"|use_sliding_window|rope_parameters|per_layer_config|attention_bias|mlp_bias"
)
_IDLE_NUMBERS = re.compile(r"p|.*(dropout|jitter_noise|loss_coef).*")  # a module's, for training
# transformers' shared code reads these from any config that has them.
_UNDECLARED_FIELDS = {"is_causal": True, "sliding_window": None, "attention_chunk_size": None}


def find_architecture(model: Any) -> Architecture:
    config = model.config
    tables = [table for table in ARCHITECTURES if table.model_type == config.model_type]
    if not tables:
        known = ", ".join(dict.fromkeys(table.model_type for table in ARCHITECTURES))
        raise ValueError(
            f"the model's type is {quoted(config.model_type)}; expected one of {known}"
        )
    classes = [type(meta_model(table, copy.deepcopy(config))) for table in tables]
    for table, kind in zip(tables, classes, strict=True):
        if isinstance(model, kind):
            return table
    expected = " or ".join(kind.__name__ for kind in classes)
    raise ValueError(f"the model is a {type(model).__name__}; expected a {expected}")


def check_same_config(architecture: Architecture, own: Any, stock: Any, keyed: set[str]) -> None:
    """`stock` is the model that the file's keys give, and `keyed` are the fields that they set."""
    base, read = import_extra("transformers").PreTrainedConfig, stock.config
    declared, common = ({field.name for field in dataclasses.fields(x)} for x in (own, base))
    names = ((declared - common) | keyed | set(_UNDECLARED_FIELDS)) - {*architecture.unused_fields}
    pairs = [(own, read)]
    if own.is_heterogeneous or read.is_heterogeneous:
        pairs = list(zip(own.per_layer_config, read.per_layer_config, strict=False))
    for name, pair in product(sorted(filterfalse(_IDLE_FIELDS.fullmatch, names)), pairs):
        if not _is_same(*(values := [_setting(config, name) for config in pair])):
            raise _not_held(architecture, name, *values)
    rotary = getattr(stock.base_model, "rotary_emb", None)
    if rotary is not None and not _is_same(*(_rotary(type(rotary), x) for x in (own, read))):
        raise _not_held(architecture, "rope_parameters", own.rope_parameters, read.rope_parameters)


def check_same_code(layers: list[Layer], stock: nn.Module) -> None:
    modules = dict(stock.named_modules(remove_duplicate=False))
    for path, module, *_ in layers:
        own: Any = type(module)
        expected = type(modules.get(path))
        if isinstance(module, PackedExperts):
            continue
        if (kind := kind_of_packed(module)) is not None:
            own = module.dense_subclass or kind.dense
        if getattr(own, "forward", None) is not getattr(expected, "forward", None):
            place = f"a {expected.__name__}" if path in modules else "nothing"
            raise ValueError(
                f"{quoted(path or 'the model')} is a {own.__name__}, where the file has {place}"
            )
        _check_same_numbers(path, module, modules[path])


def _check_same_numbers(path: str, own: nn.Module, stock: nn.Module) -> None:
    """A module copies these from the config when it is built, and either may have changed since."""
    for name, theirs in vars(stock).items():
        if _IDLE_NUMBERS.fullmatch(name) or not (type(theirs) is float or name == "top_k"):
            continue
        if not _is_same(ours := vars(own).get(name, theirs), theirs):
            raise ValueError(
                f"{quoted(path or 'the model')} has {name} {ours!r:.300}, but the config, "
                f"which is what the file holds, gives {theirs}"
            )


def _not_held(architecture: Architecture, name: str, ours: Any, theirs: Any) -> ValueError:
    return ValueError(
        f"the config's {name} is {ours!r:.300}, but a {architecture.name} file "
        f"would give {theirs!r:.300}"
    )


def _setting(config: Any, name: str) -> Any:
    value = vars(config).get(name, _UNDECLARED_FIELDS.get(name))
    if name == "head_dim" and value is None:
        return head_size(config)
    if name == "sliding_window":
        slides = "sliding_attention" in (vars(config).get("layer_types") or ["sliding_attention"])
        return value if slides and value and value < config.max_position_embeddings else None
    return value


def _rotary(kind: type, config: Any) -> list[Any]:
    """What its `rope_parameters` come to. Many spellings give the same frequencies."""
    module = kind(copy.deepcopy(config))
    effects = [buffer.tolist() for buffer in module.buffers()]
    effects += [value for name, value in vars(module).items() if name.endswith("_scaling")]
    parameters = config.rope_parameters
    for own in [parameters] if "rope_type" in parameters else filter(None, parameters.values()):
        # What changes later in a text
        original = own.get("original_max_position_embeddings") or config.max_position_embeddings
        if own["rope_type"] == "dynamic":
            effects.append("dynamic")
        if own.get("long_factor") != own.get("short_factor"):
            effects += [original, own["long_factor"]]
        if beta := own.get("llama_4_scaling_beta"):
            effects += [original, beta]
    return effects


def _is_same(ours: Any, theirs: Any) -> bool:
    """A file's numbers are float32."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return ours.keys() == theirs.keys() and all(_is_same(ours[k], theirs[k]) for k in ours)
    if isinstance(ours, list | tuple) and isinstance(theirs, list | tuple):
        return len(ours) == len(theirs) and all(map(_is_same, ours, theirs))
    if float in (type(ours), type(theirs)) and {type(ours), type(theirs)} <= {int, float}:
        return math.isclose(ours, theirs, rel_tol=1e-5)
    return bool(ours == theirs) or not (ours or theirs)

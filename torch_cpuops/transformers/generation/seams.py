"""Where a recording meets transformers' cache, masks and attention. This module imports it."""

import copy
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache, masking_utils
from transformers.integrations import sdpa_attention
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ..._core.watching import CodeWatch, comes_from_library, is_all_libraries
from ...graph import FAR, CacheLayer, Recorder, attend, keep_state, state, store
from ...models import Replacement
from ..layers import packed_sequences, sdpa
from ..layers.delta_net import DeltaNet

_NAME = "cpuops_recording"  # of the attention in a twin's configuration
_IMPLEMENTATIONS = ("sdpa", "eager")
_MASKS = ("create_causal_mask", "create_sliding_window_causal_mask", "create_masks_for_generate")


class Seams:
    """For one reading of a model."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._configs: dict[int, Any] = {}
        self._layers: list[Any] | None = None

    def adjust(self, module: Any) -> None:
        """A twin runs its class's own code, apart from the functions of a patched delta net."""
        own = vars(module)
        sdpa.uninstall(module)
        for name in [name for name, value in own.items() if isinstance(value, Replacement)]:
            if isinstance(replacement := own.pop(name), DeltaNet):
                own[name] = replacement.bound_to(module)
        if hasattr(own.get("config"), "_attn_implementation"):
            own["config"] = self._twin_of(own["config"])
        if hasattr(module, "_apply_gate"):  # which packed experts lack
            own["forward"] = lambda *_, **__: self.recorder.abort("its experts are not packed")

    def _twin_of(self, config: Any) -> Any:
        if id(config) not in self._configs:
            ours = self._configs[id(config)] = copy.copy(config)
            parts = {
                k: self._twin_of(v)
                for k, v in vars(config).items()
                if v and k in config.sub_configs
            }
            vars(ours).update(parts, _attn_implementation_internal=_NAME, cpuops=(self, config))
        return self._configs[id(config)]

    def is_idle(self, hook: Any) -> bool:
        """These act only on arguments with which a call never reaches the plan."""
        home = getattr(hook, "__module__", None)
        return home in ("transformers.utils.output_capturing", packed_sequences.__name__)

    def registered(self, classes: Iterable[type]) -> list[Any]:
        """The functions that these modules may find by name."""
        files = sorted({kind.__module__ for kind in classes} & sys.modules.keys())
        interfaces = [_interface(sys.modules[name]) for name in files]
        interfaces.append(masking_utils.ALL_MASK_ATTENTION_FUNCTIONS)
        return [each.get(name) for each in interfaces for name in _IMPLEMENTATIONS]

    def functions(self) -> list[tuple[Any, str]]:
        """Those of other files than a model's own that shape its attention."""
        return [(sdpa_attention, "sdpa_attention_forward"), *((masking_utils, x) for x in _MASKS)]

    def logits(
        self, model: Any, recorder: Recorder, past: int, tokens: Tensor, positions: Tensor
    ) -> Tensor:
        self._layers = self._layers or DynamicCache(config=model.config).layers
        self.recorder, self.cache = recorder, _Cache(recorder, self._layers, past, self._dtype)
        self.windows: dict[int, tuple[Tensor, int | None]] = {}  # by the mask's address
        mask = torch.ones(len(tokens), past + tokens.size(1), dtype=torch.long)
        given = {"attention_mask": mask, "position_ids": positions, "cache": self.cache}
        try:
            return model(input_ids=tokens, use_cache=True, return_dict=True, **given).logits
        finally:
            del self.recorder, self.cache  # which hold the recorded tensors


class _Cache(DynamicCache):
    """Within a layer, it offers only what a step can do."""

    def __init__(self, recorder: Recorder, layers: list[Any], past: int, dtype: Any) -> None:
        self._recorder, self._layers, self._past, self.dtype = recorder, layers, past, dtype
        self.offloading, self.layer_class_to_replicate = False, None
        self.stored: dict[int, tuple[Tensor, Tensor, CacheLayer]] = {}  # by the keys' id

    @property
    def layers(self) -> Any:  # type: ignore[override]
        if self._recorder.is_in_region:
            self._recorder.abort("it uses its cache in a way that no step does")
        return self._layers

    def get_seq_length(self, layer_idx: int = 0) -> int:
        if self._recorder.is_in_region:
            self._recorder.abort("it reads the length of its cache")
        return self._past

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> Any:
        keys, values = store(key_states, value_states, CacheLayer(layer_idx), self._past)
        self.stored[id(keys)] = keys, values, CacheLayer(layer_idx)
        return keys, values

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor:
        return state(CacheLayer(layer_idx), "conv" if state_idx == 0 else "other", self.dtype)

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor:
        # Not float32, or the layer would look into the cache to overwrite it.
        return state(CacheLayer(layer_idx), "rule" if state_idx == 0 else "other", torch.float64)

    def update_recurrent_state(
        self, recurrent_states: Any, layer_idx: int, *_: Any, **__: Any
    ) -> Any:
        return keep_state(recurrent_states, CacheLayer(layer_idx))

    def is_recording_past(self, layer_idx: int) -> bool:
        return False

    def increase_count(self, layer_idx: int, state_idx: int) -> None:
        pass


def _interface(file: Any) -> Any:
    return getattr(file, "ALL_ATTENTION_FUNCTIONS", ALL_ATTENTION_FUNCTIONS)


def _mask(config: Any, mask_function: Any, local_size: int | None = None, **given: Any) -> Tensor:
    """Gives a mask of the usual type, and notes its window if it is causal and nothing more."""
    seams, real = config.cpuops
    name, sizes = real._attn_implementation, (given["q_length"], given["kv_length"])
    stock = {"sdpa": masking_utils.sdpa_mask, "eager": masking_utils.eager_mask}.get(name)
    dtype = torch.bool if name == "sdpa" else given["dtype"]
    mask = torch.ones(given["batch_size"], 1, *sizes, dtype=dtype)
    reach = local_size or FAR
    near = [0, 1, 2, 5, reach - 1, reach, reach + 1, 2 * reach + 3]
    keys = torch.tensor(near)
    queries, zero = keys[:, None], keys[:1]
    expected = (keys <= queries) & (queries - keys < (local_size or 4 * FAR))
    is_stock = stock is not None and masking_utils.ALL_MASK_ATTENTION_FUNCTIONS[name] is stock
    is_plain = is_stock and not seams.recorder.source(given.get("attention_mask"))
    if (
        is_plain
        and is_all_libraries(mask_function)
        and torch.equal(mask_function(zero, zero, queries, keys), expected)
    ):
        seams.windows[mask.data_ptr()] = mask, local_size
    return mask


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """Records the model's own function, with the claim that `Attend` does the same."""
    seams, real = module.config.cpuops
    name, abort, mask = real._attn_implementation, seams.recorder.abort, attention_mask
    made, window = seams.windows.get(mask is not None and mask.data_ptr(), (None, None))
    _, values, layer = seams.cache.stored.get(id(key), (None, None, None))
    if name not in _IMPLEMENTATIONS:
        abort(f"its attention is {name!r}, not 'sdpa' or 'eager'")
    is_causal = options.get("is_causal") is not False and getattr(module, "is_causal", True)
    if made is None or made.shape != mask.shape or not is_causal:
        abort("its attention is not plainly causal, with or without a window")
    if values is not value:
        abort("it attends to other keys or values than its cache's")
    files = [sys.modules.get(kind.__module__) for kind in type(module).__mro__]
    file: Any = next((each for each in files if hasattr(each, "eager_attention_forward")), None)
    mask = None if name == "sdpa" and mask.size(2) == 1 else mask
    function = _interface(file).get_interface(name, file and file.eager_attention_forward)
    home = (file, "eager_attention_forward") if name == "eager" else seams.functions()[0]
    # Probes are short, and such code often does something else on a long context.
    if seams.recorder.is_wary and not (comes_from_library(function) and CodeWatch(*home).holds()):
        abort("other code has replaced its attention function, or a part of it")
    with seams.recorder.trusting():
        result, _ = function(module, query, key, value, mask, **options)
    scale = options.get("scaling") or query.size(3) ** -0.5
    settings = {"scale": scale, "window": window, "softcap": options.get("softcap")}
    settings["sinks"] = options.get("s_aux")
    return attend(result, query, key, value, mask, layer, settings), None


AttentionInterface.register(_NAME, _attention)
AttentionMaskInterface.register(_NAME, _mask)

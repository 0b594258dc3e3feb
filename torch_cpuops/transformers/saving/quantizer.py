"""Packed models behind transformers' quantizer interface. Importing this registers them."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from transformers.conversion_mapping import (
    get_checkpoint_conversion_mapping,
    register_checkpoint_conversion_mapping,
)
from transformers.core_model_loading import WeightRenaming
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from ...models import METHOD, VERSION, Checkpoint, check_version, fuse
from ...packed import check_activations, check_model_format, skip_patterns
from .packing import Packing
from .rebuilding import Rebuilding

# transformers skips a `quant_method` that it does not know, but raises on such a fusion, by name.
_GUARD = "torch_cpuops (install torch-cpuops and call torch_cpuops.register() to load this model)"


class PackedConfig(QuantizationConfigMixin):
    """What a packed folder's config says. Pickles name this."""

    def __init__(self) -> None:
        self.quant_method: Any = METHOD
        self.format_version = VERSION


@register_quantization_config(METHOD)
class CpuOpsConfig(PackedConfig):
    """Makes `from_pretrained` pack each weight as it is read. The arguments are `quantize`'s."""

    def __init__(
        self, format: str = "R8", skip: Sequence[str] = (), *, activations: str = "int8"
    ) -> None:
        super().__init__()
        check_model_format(format)
        check_activations(activations)
        self.format, self.skip, self.activations = format, skip_patterns(skip), activations

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        check_version(config_dict.get("format_version", VERSION))
        names = config_dict.keys() & {"format", "skip", "activations"}
        return super().from_dict({name: config_dict[name] for name in names}, *args, **kwargs)


@register_quantizer(METHOD)
class PackedQuantizer(HfQuantizer):
    _rebuilding: Rebuilding | None = None  # only while a packed checkpoint loads
    _packing: Packing | None = None  # only while a dense one does
    _saved: tuple[dict[str, Any], dict[str, str]]  # only during a save

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True

    def is_serializable(self) -> bool:
        return True

    @classmethod
    def saving(cls, tensors: dict[str, Any], metadata: dict[str, str]) -> "PackedQuantizer":
        quantizer = cls(PackedConfig())
        quantizer._saved = tensors, metadata
        return quantizer

    def get_state_dict_and_metadata(self, model: Any) -> tuple[Any, dict[str, str]]:
        return self._saved

    def update_device_map(self, device_map: Any) -> None:
        devices = device_map.values() if isinstance(device_map, dict) else ()
        if any(str(device) != "cpu" for device in devices):
            raise ValueError(
                f"a packed model loads on the CPU, but device_map is {device_map}: "
                "leave that out, and move the model afterwards"
            )

    def update_attn_implementation(self, config: Any) -> Any:
        """The one step that sees the config before the model is built."""
        if getattr(config, "distributed_config", None) is not None:
            raise ValueError("a packed model takes no distributed_config: split it after loading")
        _lift_guard(config)
        return config

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        files = kwargs["checkpoint_files"]
        if not self.pre_quantized and not _is_packed(files, model.config):
            self._packing = Packing(model, self.quantization_config)
            return
        checkpoint = Checkpoint(files)
        manifest = checkpoint.manifest
        if manifest is None and not self.pre_quantized:
            manifest = checkpoint.inferred_manifest(model.config)
        if manifest is not None:
            self._rebuilding = Rebuilding(model, checkpoint, manifest)
            self._rebuilding.prepare()
        elif checkpoint.packed_names():
            raise ValueError(f"the checkpoint's safetensors have lost their {METHOD!r} metadata")
        # Otherwise it is a dense model that was given the config of a packed one.

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return self._packing is not None and self._packing.expect(param_name)

    def get_quantize_ops(self) -> Packing | None:
        return self._packing

    def update_weight_conversions(self, weight_conversions: Any, model: Any) -> Any:
        return weight_conversions if self._rebuilding is None else self._rebuilding.renamings

    def get_new_dtype(self, converter: Any, param: Any, dtype: Any) -> torch.dtype | None:
        """Unless another dtype is asked for, each tensor keeps its own, and so its bits."""
        if self._rebuilding is not None and self._rebuilding.keeps_dtypes:
            return None
        return super().get_new_dtype(converter, param, dtype)

    def postprocess_model(self, model: Any, **_: Any) -> Any:
        """The stock method would mark the configs as quantized, which changes some models' code."""
        # As on the model that was saved: with these, `half` and a `Trainer` without adapters raise.
        del model.is_quantized, model.quantization_method, model.hf_quantizer
        rebuilding, self._rebuilding = self._rebuilding, None
        packing, self._packing = self._packing, None
        if packing is not None:
            packing.finish()
        if rebuilding is None:
            unmark(model.config)
            return model
        rebuilding.finish(model.config.dtype)
        fuse(model)
        mark(model.config)
        return model


def _is_packed(files: Sequence[str] | None, config: Any) -> bool:
    """For a checkpoint whose config does not say."""
    if not files or not all(str(file).endswith(".safetensors") for file in files):
        return False
    checkpoint = Checkpoint(files)
    return checkpoint.manifest is not None or not checkpoint.inferred_manifest(config).is_empty


def _configs(config: Any) -> Iterator[Any]:
    """A part's own config is all that is read when only that part is loaded."""
    yield config
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            yield from _configs(part)


def mark(config: Any) -> None:
    config.quantization_config = PackedConfig()
    for part in _configs(config):
        part.fusion_config = {**(getattr(part, "fusion_config", None) or {}), _GUARD: True}


def unmark(config: Any) -> None:
    if isinstance(getattr(config, "quantization_config", None), PackedConfig):
        del config.quantization_config
    _lift_guard(config)


def _lift_guard(config: Any) -> None:
    for part in _configs(config):
        if fusions := getattr(part, "fusion_config", None):
            part.fusion_config = {k: v for k, v in fusions.items() if not k.startswith(METHOD)}
            if not part.fusion_config:
                del part.fusion_config


class _RefuseBlocks(WeightRenaming):
    """Stops the load of packed weights whose config does not say so."""

    def rename_source_key(self, source_key: str) -> tuple[str, None]:
        if source_key.endswith("_proj.blocks"):
            raise ValueError(
                f"{source_key} is packed, but the config does not say so: pass "
                f"quantization_config={{'quant_method': {METHOD!r}}} to from_pretrained"
            )
        return source_key, None


# The renamings under this name are applied to every checkpoint that is loaded.
register_checkpoint_conversion_mapping(
    "legacy",
    [*get_checkpoint_conversion_mapping("legacy"), _RefuseBlocks("_proj.blocks", "_proj.blocks")],
    overwrite=True,
)

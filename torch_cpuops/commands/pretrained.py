"""Models in transformers' layout, dense or packed, opened without running any code of their own."""

import math
import warnings
from typing import Any

import torch

from .._core.text import quoted
from ..gguf import check_available
from ..models import METHOD, listed
from ..packed import Mixture, describe
from ..runtime import Sampling
from . import adapter
from .folder import TOKENIZER_FILES, Folder

_WEIGHTS, _INDEX, _MODULES = "model.safetensors", "model.safetensors.index.json", "modules.json"
_SMALL_FILES = ("*config*.json", _INDEX, _MODULES, *TOKENIZER_FILES)
_MISTRAL3 = "mistral3"  # Unlike the Gemmas and Qwens that take images, it is no listed causal LM.
_UNBOUNDED_CONTEXT = 1 << 20  # of a model without positions
_NO_FOREIGN_CODE: dict[str, Any] = {
    "trust_remote_code": False,
    "use_safetensors": True,
    # Each of these could otherwise fetch a kernel, which the config may name.
    "use_kernels": False,
    "attn_implementation": None,
    "experts_implementation": None,
}


def open_folder(name: str) -> "LanguageModel | SentenceModel":
    try:
        import transformers  # noqa: F401
    except ImportError as error:
        raise ImportError("install torch-cpuops with its `transformers` extra") from error

    folder = Folder(name, _SMALL_FILES)
    if folder.has(adapter.CONFIG):
        base = quoted(folder.json(adapter.CONFIG).get("base_model_name_or_path") or "")
        raise folder.error(f"it is an adapter: pass it as --adapter, with its base model {base}")
    if folder.has(_MODULES):
        return SentenceModel(folder)
    if not folder.has("config.json"):
        raise folder.error("it has no config.json. For a GGUF file, give its path or REPO:FILE")
    return LanguageModel(folder)


class LanguageModel:
    """What `gguf.ModelFile` is for a file. Only `load` reads or downloads weights."""

    def __init__(self, folder: Folder) -> None:
        from transformers import AutoConfig

        self.folder = folder
        with folder.reading("its config.json cannot be used"):
            self._config = AutoConfig.from_pretrained(folder.path, trust_remote_code=False)
        _check_writes_text(folder, self._config)
        text = self._config.get_text_config(decoder=True)
        self.takes_images = getattr(self._config, "vision_config", None) is not None
        stated = [getattr(each, "quantization_config", None) for each in (self._config, text)]
        quantization = stated[0] or stated[1]
        self.is_packed = bool(quantization)
        if quantization and (method := quantization.get("quant_method")) != METHOD:
            raise folder.error(
                f"it is quantized as {quoted(method)}, which the commands do not read. Pass its "
                "dense original, with --format to pack it, or a GGUF file of it as REPO:FILE.gguf"
            )
        self.sampling = _sampling(folder)
        self.context_length: int = getattr(text, "max_position_embeddings", 0) or _UNBOUNDED_CONTEXT

    def tokenizer(self) -> Any:
        if self.folder.tokenizer is None:
            raise self.folder.error("it has no tokenizer: save one there with save_pretrained")
        return self.folder.tokenizer

    def load(
        self,
        dtype: torch.dtype | None,
        check_memory: bool,
        format: str | None = None,
        activations: str = "int8",
    ) -> Any:
        """A dense folder is packed in `format` as it is read. With no `dtype`, it has its own."""
        from ..transformers import CpuOpsConfig

        files = _weight_files(self.folder, getattr(self._config, "transformers_weights", None))
        self.folder.fetch_weights(files)
        if check_memory:
            check_available(self._needed_bytes(files, dtype, format))
        options = dict(_NO_FOREIGN_CODE)
        if format:  # A None would hide what a packed folder's config says.
            options["quantization_config"] = CpuOpsConfig(format, activations=activations)
        with self.folder.reading("its weights cannot be loaded"):
            loaded: Any = _auto_class(self._config).from_pretrained(
                self.folder.path,
                dtype=dtype,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                **options,
            )
        model, report = loaded
        # transformers leaves both kinds random.
        if missing := report["missing_keys"]:
            raise self.folder.error(f"its weights lack {listed(missing)}")
        if misfits := [key for key, *_ in report["mismatched_keys"]]:
            raise self.folder.error(f"its config.json gives another shape for {listed(misfits)}")
        if spare := report["unexpected_keys"]:
            warnings.warn(f"{self.folder.name}: the model leaves out {listed(spare)}", stacklevel=2)
        self.folder.add_end_token(model.generation_config)
        return model

    def _needed_bytes(
        self, files: list[str], dtype: torch.dtype | None, format: str | None
    ) -> float:
        """Errs low. Dense weights in their own dtype stay in their files."""
        from safetensors import safe_open

        paths = [self.folder.path / file for file in files]
        if self.is_packed:
            return sum(path.stat().st_size for path in paths)
        count = 0
        with self.folder.reading("its weights cannot be loaded"):
            for file in (safe_open(path, "pt") for path in paths):
                count += sum(math.prod(file.get_slice(key).get_shape()) for key in file.keys())  # noqa: SIM118
        if format is None:
            return count * dtype.itemsize if dtype and dtype != self._config.dtype else 0
        block = describe(Mixture(format, {}).format_of("", inputs=0))
        return count * block.block_bytes / block.block_weights


class SentenceModel:
    """A folder of sentence-transformers."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder

    def load(self) -> Any:
        try:
            from sentence_transformers import SentenceTransformer
        except ImportError as error:
            raise ImportError(
                f"an embedding model needs sentence-transformers ({error})"
            ) from error

        folder = self.folder
        of_modules = (f"*/{each}" for each in ("model*.safetensors*", *TOKENIZER_FILES))
        folder.fetch([*_weight_files(folder), *of_modules])
        pickles = [*folder.path.glob("**/pytorch_model*.bin")]
        if bare := [each for each in pickles if not any(each.parent.glob("model*.safetensors"))]:
            folder.fetch_weights([str(bare[0].with_name(_WEIGHTS).relative_to(folder.path))])
        with folder.reading("it cannot be loaded"):
            options = dict(_NO_FOREIGN_CODE)
            return SentenceTransformer(str(folder.path), device="cpu", model_kwargs=options)


def _auto_class(config: Any) -> Any:
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    return AutoModelForImageTextToText if config.model_type == _MISTRAL3 else AutoModelForCausalLM


def _check_writes_text(folder: Folder, config: Any) -> None:
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MASKED_LM_MAPPING

    name = (config.architectures or [config.model_type])[0]
    is_decoder = type(config) not in MODEL_FOR_MASKED_LM_MAPPING or vars(config).get("is_decoder")
    has_other_head = name.endswith(("Classification", "QuestionAnswering"))
    if config.is_encoder_decoder:
        raise folder.error(f"it is a {quoted(name)}, and the commands run no encoder-decoder")
    is_listed = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or config.model_type == _MISTRAL3
    if not is_listed or has_other_head or not is_decoder:
        kinds = "neither a language model that writes text nor a model of sentence-transformers"
        raise folder.error(f"it is a {quoted(name)}, which is {kinds}")


def _weight_files(folder: Folder, name: str | None = None) -> list[str]:
    """Those that transformers will open. `name` is the file that the config asks for, if any."""
    name = name or (_INDEX if folder.has(_INDEX) and not folder.has(_WEIGHTS) else _WEIGHTS)
    if not name.endswith(".json"):
        return [name]
    with folder.reading(f"its {name} is damaged"):
        return sorted({str(file) for file in folder.json(name)["weight_map"].values()})


def _sampling(folder: Folder) -> dict[str, float]:
    """What its publisher recommends. A bad value does not make the model unusable."""
    stored, settings = folder.json("generation_config.json"), {}
    for name, (low, high) in Sampling.RANGES.items():
        if (value := stored.get(name)) is None:
            continue
        if type(value) in (int, int if name == "top_k" else float) and low <= value <= high:
            settings[name] = value
        else:
            problem = f"generation_config.json has {name} {quoted(value)}"
            warnings.warn(f"{problem}; expected {low} to {high}, so it is ignored", stacklevel=2)
    return settings

"""A LoRA adapter that peft saved."""

from typing import Any

from torch import nn

from .._core.text import quoted
from .folder import TOKENIZER_FILES, Folder

CONFIG = "adapter_config.json"


class Adapter:
    def __init__(self, name: str) -> None:
        """Checks all that it can without the model."""
        try:
            from peft import PeftModel
        except ImportError as error:
            raise ImportError("--adapter needs peft: pip install peft") from error

        self._load = PeftModel.from_pretrained
        self._folder = folder = Folder(name, [CONFIG, *TOKENIZER_FILES])
        if not folder.has(CONFIG):
            raise folder.error(f"it has no {CONFIG}, so it is not an adapter that peft saved")
        config = folder.json(CONFIG)
        # The first switches on in mid-text, and the second names a module to import.
        is_special = config.get("alora_invocation_tokens") or config.get("megatron_config")
        if config.get("peft_type") != "LORA" or is_special:
            raise folder.error("it is not a plain LoRA or DoRA adapter")
        if (task := config.get("task_type")) not in (None, "CAUSAL_LM"):
            raise folder.error(f"it is an adapter for {quoted(task)}, not for writing text")
        folder.fetch_weights(["adapter_model.safetensors"])
        self.tokenizer = folder.tokenizer  # which `Trainer` saves with it
        self._base = config.get("base_model_name_or_path")
        self.needs_dense = bool(config.get("modules_to_save") or config.get("target_parameters"))

    def put_on(self, model: Any) -> Any:
        """A `PeftModel`."""
        self._folder.add_end_token(model.generation_config)
        origin = f"was made for {quoted(self._base)}, and " if self._base else ""
        with self._folder.reading(f"this adapter {origin}does not fit the model"):
            path = str(self._folder.path)
            return self._load(model, path, strict_adapter_check="error", torch_device="cpu")

    def merge_into(self, model: Any) -> Any:
        """The sum goes into the layer's own weight, so a tied head first gets one."""
        head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
        tuned = self.put_on(model)
        is_adapted = (head, embedding) != (
            model.get_output_embeddings(),
            model.get_input_embeddings(),
        )
        if is_adapted and head.weight is embedding.weight and type(head.weight) is nn.Parameter:
            head.weight = nn.Parameter(head.weight.detach().clone())
            model.config.tie_word_embeddings = False
        with self._folder.reading("it cannot be merged"):
            return tuned.merge_and_unload(safe_merge=True)

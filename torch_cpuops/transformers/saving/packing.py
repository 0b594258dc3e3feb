"""Packs the stock model that `from_pretrained` builds while its dense checkpoint is read."""

from typing import Any

from transformers.core_model_loading import ConversionOps

from ...models import check_each_matches, quantize
from ...packed import Arrivals, PackedTensor, kinds_for, planner_for


class Packing(ConversionOps):
    """The last step of each weight's conversion. The result is that of `quantize`."""

    def __init__(self, model: Any, config: Any) -> None:
        self._model, self._config = model, config
        kinds = kinds_for(config.format)
        check_each_matches(config.skip, model, kinds)
        for target, source in model.all_tied_weights_keys.items():  # A tie changes the formats.
            owner, _, name = target.rpartition(".")
            setattr(model.get_submodule(owner), name, model.get_parameter_or_buffer(source))
        plan = planner_for(model, config.format)
        self._arrivals = Arrivals(model, kinds, plan, config.skip, config.activations)

    def expect(self, name: str) -> bool:
        """transformers asks this of each of the checkpoint's tensors, before it reads the first.

        It would give any that is expected the model's dtype, even if its layer has another.
        """
        model = self._model
        if name not in self._arrivals or model.get_parameter(name).dtype != model.config.dtype:
            return False
        self._arrivals.expect(name)
        return True

    def convert(self, input_dict: dict[str, Any], *_: Any, **__: Any) -> dict[str, Any]:
        tensors = {name: x[0] if isinstance(x, list) else x for name, x in input_dict.items()}
        for name, tensor in list(tensors.items()):
            tensors |= self._arrivals.receive(name, tensor)
        return tensors

    def finish(self) -> None:
        model, config = self._model, self._config
        self._arrivals.swap()
        quantize(model, config.format, skip=config.skip, activations=config.activations)
        # Any one of them that still lay in its file would keep all of that file mapped.
        for tensor in (*model.parameters(), *model.buffers()):
            if not isinstance(tensor, PackedTensor):
                tensor.data = tensor.data.clone()

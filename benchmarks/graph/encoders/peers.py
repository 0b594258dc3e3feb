"""Other engines' int8 forms of an encoder, at torch's thread count.

Each is converted once, and kept in a folder.
"""

import os

# Before the imports, which otherwise report their use to their makers.
os.environ.update(CI="true", ORT_DISABLE_TELEMETRY="1")

import functools
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import ctranslate2
import nncf
import numpy as np
import onnx
import onnxruntime
import openvino
import torch
import transformers
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.transformers.optimizer import optimize_model
from torch import Tensor, nn

from ...models.encoder_workloads import NAMES, Inputs, load, takes_text, workloads

# Takes the inputs, untimed, and gives the call that computes their last hidden states.
Contender = Callable[[Inputs], Callable[[], Any]]

PEERS = ("ONNX Runtime", "OpenVINO", "OpenVINO, weights only", "CTranslate2")
VERSIONS = {"openvino": openvino.__version__.split("-")[0], "ctranslate2": ctranslate2.__version__}


def peers(model: str, cache: Path) -> dict[str, Contender]:
    folder = cache / "-".join([model, onnxruntime.__version__, *VERSIONS.values()])

    def kept(name: str, convert: Callable[[str, Path], None]) -> str:
        if not (folder / name).exists():
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder) as unfinished:
                convert(model, result := Path(unfinished) / name)
                result.rename(folder / name)
        return str(folder / name)

    found = {
        "ONNX Runtime": _onnx_runtime(kept("int8.onnx", _convert_onnx)),
        "OpenVINO": _openvino(model, kept("calibrated", _calibrate)),
        "OpenVINO, weights only": _openvino(model, kept("compressed", _compress)),
    }
    if model != "ViT-base":  # for which it has no converter
        found["CTranslate2"] = _ctranslate2(model, kept("ctranslate2", _convert_ctranslate2))
    return found


class _States(nn.Module):
    """A model as the tracers want it: from tensors in order to one tensor."""

    def __init__(self, model: str, attention: str) -> None:
        super().__init__()
        self.model = load(model, attn_implementation=attention)
        # With padding, so that the trace keeps the mask.
        *_, self.example = workloads(model).timed.values()
        self.eval()

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.model(**dict(zip(self.example, inputs, strict=True))).last_hidden_state


def _arrays(inputs: Inputs) -> dict[str, np.ndarray]:
    return {name: tensor.numpy() for name, tensor in inputs.items()}


def _divided_attention(_: nn.Module, q: Tensor, k: Tensor, v: Tensor, *__: Any, **___: Any) -> Any:
    """Without a mask, ONNX Runtime's optimizer knows attention only if its scale is a division."""
    weights = (q @ k.transpose(2, 3) / int(q.size(3)) ** 0.5).softmax(-1)
    return (weights @ v).transpose(1, 2), None


def _convert_onnx(model: str, path: Path) -> None:
    """The transformer optimizer, then dynamic quantization."""
    transformers.AttentionInterface.register("divided", _divided_attention)
    states = _States(model, "divided" if model == "ViT-base" else "eager")
    axes = {0: "batch", 1: "tokens"} if takes_text(model) else {0: "batch"}
    plain, fused = (str(path.with_name(name)) for name in ("plain.onnx", "fused.onnx"))
    torch.onnx.export(
        states,
        tuple(states.example.values()),
        plain,
        input_names=list(states.example),
        dynamic_axes=dict.fromkeys(states.example, axes),
        opset_version=17,
        dynamo=False,  # the optimizer's patterns are those of this exporter
    )
    config = states.model.config
    kind = {"whisper": "bart"}.get(config.model_type, config.model_type)
    optimized = optimize_model(plain, kind, config.num_attention_heads, config.hidden_size)
    if optimized.get_fused_operator_statistics()["Attention"] != config.num_hidden_layers:
        raise RuntimeError(f"ONNX Runtime's optimizer did not fuse the attention of {model}")
    optimized.save_model_to_file(fused)
    quantize_dynamic(
        fused,
        path,
        ["MatMul", "Attention"],
        per_channel=True,
        reduce_range=not _has_vnni(),  # without which its sums saturate
        extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
    )


def _has_vnni() -> bool:
    return "vnni" in Path("/proc/cpuinfo").read_text()


def _onnx_runtime(path: str) -> Contender:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])

    def bind(inputs: Inputs) -> Callable[[], Any]:
        feed = _arrays(inputs)
        return lambda: session.run(None, feed)[0]

    return bind


def _traced_by_openvino(model: str) -> openvino.Model:
    states = _States(model, "sdpa")
    shapes = [
        [-1, -1] if takes_text(model) else [-1, *x.shape[1:]] for x in states.example.values()
    ]
    example = tuple(states.example.values())
    traced = openvino.convert_model(states, example_input=example, input=shapes)
    for port, name in zip(traced.inputs, states.example, strict=True):
        port.get_tensor().set_names({name})
    return traced


def _calibrate(model: str, folder: Path) -> None:
    """NNCF's post-training quantization of weights and activations."""
    samples = nncf.Dataset(workloads(model).calibration, _arrays)
    int8 = nncf.quantize(_traced_by_openvino(model), samples, model_type=nncf.ModelType.TRANSFORMER)
    openvino.save_model(int8, folder / "model.xml", compress_to_fp16=False)


def _compress(model: str, folder: Path) -> None:
    """NNCF's int8 weights, whose activations the CPU plugin may round as it runs."""
    int8 = nncf.compress_weights(_traced_by_openvino(model))
    openvino.save_model(int8, folder / "model.xml", compress_to_fp16=False)


def _openvino(model: str, folder: str) -> Contender:
    core = openvino.Core()
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": torch.get_num_threads()}

    @functools.cache
    def request(shape: torch.Size | None) -> openvino.InferRequest:
        network = core.read_model(f"{folder}/model.xml")
        if shape:
            network.reshape(list(shape))
        return core.compile_model(network, "CPU", settings).create_infer_request()

    def bind(inputs: Inputs) -> Callable[[], Any]:
        """Static shapes are faster, and only texts vary."""
        shape = None if takes_text(model) else next(iter(inputs.values())).shape
        infer = partial(request(shape).infer, _arrays(inputs), True, True)  # without copies
        return lambda: infer()[0]

    return bind


def _convert_ctranslate2(model: str, folder: Path) -> None:
    converter = ctranslate2.converters.TransformersConverter(NAMES[model])
    converter.convert(str(folder), quantization="int8")


def _ctranslate2(model: str, folder: str) -> Contender:
    kind = ctranslate2.Encoder if takes_text(model) else ctranslate2.models.Whisper
    engine = kind(folder, compute_type="int8", intra_threads=torch.get_num_threads())

    def bind(inputs: Inputs) -> Callable[[], Any]:
        if not takes_text(model):
            features = np.ascontiguousarray(inputs["input_features"])
            return lambda: engine.encode(ctranslate2.StorageView.from_array(features))
        pairs = zip(inputs["input_ids"], inputs["attention_mask"].bool(), strict=True)
        rows = [ids[is_token].tolist() for ids, is_token in pairs]
        return lambda: engine.forward_batch(rows).last_hidden_state

    return bind

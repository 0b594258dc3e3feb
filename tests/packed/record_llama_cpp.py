"""Records the errors of llama.cpp's quantizer, and its mixtures. It needs llama-cpp-python."""

import json
import tempfile
from pathlib import Path

import gguf
import llama_cpp
import numpy as np

from benchmarks.measuring.ggml_quantizer import ggml_quantize
from tests.blocks import weights_of
from tests.packed import llama_cpp_cases as cases


def write(path, settings):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(settings["layers"])
    writer.add_embedding_length(settings.get("hidden", 256))
    writer.add_context_length(64)
    writer.add_feed_forward_length(512)
    writer.add_head_count(8)
    writer.add_head_count_kv(1)
    writer.add_layer_norm_rms_eps(1e-5)
    if "experts" in settings:
        writer.add_expert_count(settings["experts"])
        writer.add_expert_used_count(2)
    for name, shape in cases.shapes_of(**settings).items():
        writer.add_tensor(name, np.ones(shape, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def types_in(mixture, settings):
    """Each matrix's type id as a letter, in the order of `shapes_of`."""
    with tempfile.TemporaryDirectory() as folder:
        write(dense := Path(folder, "dense.gguf"), settings)
        options, out = llama_cpp.llama_model_quantize_default_params(), Path(folder, "out.gguf")
        options.ftype = gguf.LlamaFileType[f"MOSTLY_{mixture}"]
        assert llama_cpp.llama_model_quantize(bytes(dense), bytes(out), options) == 0
        types = {tensor.name: tensor.tensor_type for tensor in gguf.GGUFReader(out).tensors}
    return "".join(chr(ord("a") + types[name]) for name in cases.shapes_of(**settings))


if __name__ == "__main__":
    errors = {
        format: {
            name: round(cases.error_of(weights_of(ggml_quantize(w, format), format), w), 6)
            for name, w in cases.weights().items()
        }
        for format in cases.SEARCHED
    }
    types = {
        mixture: {name: types_in(mixture, settings) for name, settings in cases.MODELS.items()}
        for mixture in cases.MIXTURES
    }
    cases.RECORDING.write_text(json.dumps({"errors": errors, "types": types}, indent=1) + "\n")

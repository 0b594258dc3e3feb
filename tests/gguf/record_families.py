"""Converts each tiny family with llama.cpp's converter, and records the file and its logits.

    pip install llama-cpp-python==0.3.38 LLAMA_CPP/gguf-py
    ln -s LLAMA_CPP/conversion .
    python -m tests.gguf.record_families [FOLDER]

`LLAMA_CPP` is the source of the same release. Of a file, only the keys and a digest of each tensor
are recorded. The files stay in `FOLDER`, if one is given.
"""

import hashlib
import json
import sys
import tempfile
from pathlib import Path
from unittest import mock

import gguf
import numpy as np
import torch

from .comparing import logits_of, relative_error
from .families import FAMILIES, LAST, original
from .family_variants import VARIANTS
from .record_llama_cpp import RECORDINGS
from .tiny_models import PROMPT
from .vocabulary import TOKENS
from .writer import Contents, RawTensor


def read_back(path):
    """The architecture's keys and the tensors of a file of floats, by the `gguf` package."""
    reader = gguf.GGUFReader(path)
    keys = {name: field.contents() for name, field in reader.fields.items()}
    kept = ("general.architecture", "tokenizer.ggml.model", keys["general.architecture"] + ".")
    return Contents(
        {name: value for name, value in keys.items() if name.startswith(kept)},
        {tensor.name: RawTensor.of_floats(tensor.data) for tensor in reader.tensors},
    )


def digests(contents):
    return {
        name: f"{list(tensor.shape)} {hashlib.sha256(tensor.data.tobytes()).hexdigest()[:8]}"
        for name, tensor in contents.tensors.items()
    }


def convert(model, path, **options):
    from conversion import get_model_class

    def no_vocabulary(self):
        self.gguf_writer.add_tokenizer_model("none")
        self.gguf_writer.add_vocab_size(len(TOKENS))

    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        # Gemma's converter counts the tokens here.
        tokens = {"model": {"vocab": TOKENS}, "added_tokens": []}
        Path(folder, "tokenizer.json").write_text(json.dumps(tokens))
        kind = get_model_class(type(model).__name__)
        converter = kind(Path(folder), gguf.LlamaFileType.ALL_F32, path, eager=True, **options)
        converter = getattr(converter, "impl", converter)
        with mock.patch.object(type(converter), "set_vocab", no_vocabulary):
            converter.write()
    return path


def llama_cpp_logits(path):
    import llama_cpp

    exact = {"type_k": llama_cpp.GGML_TYPE_F32, "type_v": llama_cpp.GGML_TYPE_F32}
    # These bindings have defaults of their own, which would override the file's.
    exact |= dict.fromkeys(("yarn_attn_factor", "yarn_beta_fast", "yarn_beta_slow"), -1.0)
    model = llama_cpp.Llama(str(path), n_ctx=256, logits_all=True, verbose=False, **exact)
    model.eval(PROMPT[0].tolist())
    return torch.from_numpy(model.scores[: PROMPT.size(1)].copy())


def main(folder):
    files, logits = {}, {}
    for name in FAMILIES:
        path = convert(original(name), Path(folder, f"{name}.gguf"))
        contents, theirs = read_back(path), llama_cpp_logits(path)
        files[name] = {"keys": contents.metadata, "tensors": digests(contents)}
        logits[name] = theirs[-LAST:].half().numpy()
        error = relative_error(theirs, logits_of(original(name)))
        print(f"{name}: llama.cpp is {error:.1e} from transformers")
    for name, (family, change) in VARIANTS.items():
        path = change(read_back(Path(folder, f"{family}.gguf"))).write(Path(folder, f"{name}.gguf"))
        logits[name] = llama_cpp_logits(path)[-LAST:].half().numpy()
    np.savez_compressed(RECORDINGS / "family_logits.npz", **logits)
    (RECORDINGS / "family_files.json").write_text(json.dumps(files, indent=0) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1] if sys.argv[1:] else scratch)

"""Records llama.cpp's logits and token ids for the test models.

    pip install llama-cpp-python==0.3.38
    python -m tests.gguf_files.record_llama_cpp

llama.cpp cannot open PQ2_0, so it is given the same weights as upstream Q2_0.
"""

import dataclasses
import json
import tempfile
from pathlib import Path

import numpy as np

from .tiny_models import PROMPT, Recipe, TinyModel

RECORDINGS = Path(__file__).with_name("recordings")
RECIPES = {
    "qwen3-yarn-tied": Recipe("qwen3", yarn=True, tied=True),
    "qwen3-rotated": Recipe("qwen3", rotation_block=128, explicit_signs=False),
    "qwen35-plain": Recipe(side_type="PQ2_0"),
    "qwen35-version1": Recipe(rotation_block=256, side_type="BF16"),
    "qwen35-version1-tiled": Recipe(rotation_block=256, grouped=False),
    "qwen35-version2": Recipe(rotation_block=128, tied=True),
}
TEXTS = [
    "hello world, he'll say 12 123",
    "  spaces \t and\r\n\nlines ",
    "naïve 日本語 🙂 x\u0301",
    "<|im_start|>user\nhello<think> [PAD266]<|im_end|><|endoftext|>",
]


def main():
    import llama_cpp

    logits, token_ids = {}, {}
    with tempfile.TemporaryDirectory() as folder:
        for name, recipe in RECIPES.items():
            side_type = recipe.side_type.replace("PQ2_0", "Q2_0")
            upstream = dataclasses.replace(recipe, matrix_type="Q2_0", side_type=side_type)
            path = TinyModel(upstream).contents.write(Path(folder, f"{name}.gguf"))
            model = llama_cpp.Llama(str(path), n_ctx=256, logits_all=True, verbose=False)
            model.eval(PROMPT[0].tolist())
            logits[name] = model.scores[: PROMPT.shape[1]].astype(np.float16)
            token_ids[recipe.architecture] = [
                model.tokenize(text.encode(), special=True) for text in TEXTS
            ]
            model.close()
    RECORDINGS.mkdir(exist_ok=True)
    np.savez_compressed(RECORDINGS / "logits.npz", **logits)
    (RECORDINGS / "token_ids.json").write_text(json.dumps(token_ids) + "\n")


if __name__ == "__main__":
    main()

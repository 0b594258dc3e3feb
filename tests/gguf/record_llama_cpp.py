"""Records llama.cpp's logits and token ids for the test models.

    pip install llama-cpp-python==0.3.38
    python -m tests.gguf.record_llama_cpp

llama.cpp cannot open PQ2_0, so it is given the same weights as upstream Q2_0.
"""

import dataclasses
import json
import tempfile
from pathlib import Path

import numpy as np

from .tiny_models import PROMPT, Recipe, TinyModel
from .vocabulary import pair_metadata
from .writer import Contents

RECORDINGS = Path(__file__).with_name("recordings")
QKV = ("attn_q", "attn_k", "attn_v")
RECIPES = {
    "qwen3-yarn-tied": Recipe("qwen3", yarn=True, tied=True),
    "qwen3-rotated": Recipe("qwen3", rotation_block=128, explicit_signs=False),
    "qwen35-plain": Recipe(side_type="PQ2_0"),
    "qwen35-version1": Recipe(rotation_block=256, side_type="BF16"),
    "qwen35-version1-tiled": Recipe(rotation_block=256, grouped=False),
    "qwen35-version2": Recipe(rotation_block=128, tied=True),
    "llama-biases": Recipe("llama", biases=(*QKV, "attn_output", "ffn_gate", "ffn_up", "ffn_down")),
    "llama3-tied": Recipe("llama", ("Q4_K", "Q6_K"), tied=True, llama3_rope=True),
    "qwen2": Recipe("qwen2", ("Q5_0", "Q4_K", "IQ4_XS"), biases=QKV),
}
PRE_TOKENIZERS = (
    *("gpt-2", "smollm", "llama-bpe", "llama3", "llama-v3"),
    *("deepseek-r1-qwen", "qwen2", "qwen35"),
)
TEXTS = [
    "hello world, he'll say 12 123",
    "  spaces \t and\r\n\nlines ",
    "naïve 日本語 🙂 x\u0301",
    "<|im_start|>user\nhello<think> [PAD266]<|im_end|><|endoftext|>",
]
MORE_TEXTS = [*TEXTS, "HE'LL it'S.see 1231231  12 a1!\n\n  .\r\n\tt ..!  ", "a<|eot_id|> to"]


def main():
    import llama_cpp

    logits, token_ids = {}, {}
    with tempfile.TemporaryDirectory() as folder:
        for name, recipe in RECIPES.items():
            side_type = recipe.side_type.replace("PQ2_0", "Q2_0")
            matrix_type = "Q2_0" if recipe.matrix_type == "PQ2_0" else recipe.matrix_type
            upstream = dataclasses.replace(recipe, matrix_type=matrix_type, side_type=side_type)
            path = TinyModel(upstream).contents.write(Path(folder, f"{name}.gguf"))
            model = llama_cpp.Llama(str(path), n_ctx=256, logits_all=True, verbose=False)
            model.eval(PROMPT[0].tolist())
            logits[name] = model.scores[: PROMPT.shape[1]].astype(np.float16)
            if recipe.architecture in ("qwen3", "qwen35"):
                token_ids[recipe.architecture] = [
                    model.tokenize(text.encode(), special=True) for text in TEXTS
                ]
            model.close()
        for pre in PRE_TOKENIZERS:
            path = Contents(pair_metadata(pre)).write(Path(folder, f"{pre}.gguf"))
            model = llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
            token_ids[f"pairs, {pre}"] = [
                model.tokenize(text.encode(), special=True) for text in MORE_TEXTS
            ]
    RECORDINGS.mkdir(exist_ok=True)
    np.savez_compressed(RECORDINGS / "logits.npz", **logits)
    (RECORDINGS / "token_ids.json").write_text(json.dumps(token_ids) + "\n")


if __name__ == "__main__":
    main()

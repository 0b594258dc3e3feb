"""Tiny embedding models and rerankers, and what llama.cpp gives for `save_gguf`'s files of them.

pip install llama-cpp-python==0.3.38
python -m tests.gguf.record_retrieval
"""

import copy
import json
import tempfile
from pathlib import Path

import torch
import transformers

from torch_cpuops import save_gguf

from .families import tiny_model
from .record_families import digests, read_back
from .record_llama_cpp import RECORDINGS
from .saved import contents_of, tiny_tokenizer

QUERY, TEXTS = "b a", ["a b cab, d!", "hello", "He'll add a CAFÉ and a bad egg", "dad"]
RERANK = "<|im_start|>user\nAsked: {query}\nFound: {document}<|im_end|>\n<think><|endoftext|>"
_LETTERS = "abcdefghlno"
_WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"',!", *_LETTERS]
_WORDS += [f"##{letter}" for letter in _LETTERS]
_BERT = {"vocab_size": len(_WORDS), "num_hidden_layers": 1}
_QWEN3 = {"head_dim": 16, "num_hidden_layers": 1}
_EMBEDDER, _RANKER = transformers.AutoModel, transformers.AutoModelForSequenceClassification
MODELS = {
    "bert, mean": ("bert", _BERT | {"pooling_mode": "mean"}, _EMBEDDER),
    "bert, cls": ("bert", _BERT | {"pooling_mode": "cls"}, _EMBEDDER),
    "qwen3, last": ("qwen3", _QWEN3 | {"pooling_mode": "lasttoken"}, _EMBEDDER),
    "bert ranker": ("bert", _BERT | {"num_labels": 1, "type_vocab_size": 1}, _RANKER),
    "qwen3 ranker": ("qwen3", _QWEN3 | {"id2label": {0: "yes", 1: "no"}}, _RANKER),
}


def original(name):
    if name.startswith("bert"):
        tokenizer = transformers.BertTokenizer({word: i for i, word in enumerate(_WORDS)})
    else:
        tokenizer = copy.deepcopy(tiny_tokenizer())
        tokenizer.chat_template = {"default": tokenizer.chat_template, "rerank": RERANK}
    return tiny_model(*MODELS[name]), tokenizer


def without_pooler(path):
    """As llama.cpp's converter writes a BERT reranker."""
    contents = contents_of(path)
    del contents.tensors["cls.weight"], contents.tensors["cls.bias"]
    del contents.metadata["bert.pooling_type"]
    return contents.write(path)


def llama_cpp_results(name, path):
    import llama_cpp

    ranks = "ranker" in name
    pooling = {"pooling_type": llama_cpp.LLAMA_POOLING_TYPE_RANK} if ranks else {}
    model = llama_cpp.Llama(str(path), embedding=True, verbose=False, **pooling)
    form = {"bert ranker": "{query}[SEP]{document}", "qwen3 ranker": RERANK}.get(name, "{document}")
    tokenize = model.tokenize
    model.tokenize = lambda text: tokenize(text, special=True)
    results = [model.embed(form.format(query=QUERY, document=text)) for text in TEXTS]
    return torch.tensor(results)[:, 0] if ranks else torch.tensor(results)


def main(path):
    recordings = {}
    for name in MODELS:
        save_gguf(*original(name), path)
        contents = read_back(path)
        recordings[name] = {"keys": contents.metadata, "tensors": digests(contents)}
        recordings[name]["results"] = _short(llama_cpp_results(name, path))
        if name == "bert ranker":
            recordings[name]["no pooler"] = _short(llama_cpp_results(name, without_pooler(path)))
    (RECORDINGS / "retrieval.json").write_text(json.dumps(recordings) + "\n")


def _short(results):
    return results.double().round(decimals=4).tolist()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder, "model.gguf"))

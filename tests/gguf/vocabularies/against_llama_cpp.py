"""Compares tokenizers with llama.cpp, on the vocabularies in a folder of its source.

    pip install llama-cpp-python==0.3.38
    python -m tests.gguf.vocabularies.against_llama_cpp llama.cpp/models [NAME...]

Each file that opens must give the tokens of its `.out` file. It must also encode and decode random
text as llama.cpp does, and so must the vocabulary that is written of it.
"""

import sys
import warnings
from pathlib import Path

from torch_cpuops.gguf import load_gguf_tokenizer
from torch_cpuops.gguf.vocabulary import tokenizer_metadata
from torch_cpuops.text import token_bytes

from .oracle import Oracle
from .samples import random_texts

SEPARATOR = "\n__ggml_vocab_test__\n"


def expected_differences(path, tokenizer):
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    lines = Path(f"{path}.out").read_text().splitlines()
    return [
        text
        for text, line in zip(texts, lines, strict=True)
        if tokenizer.encode(text, add_special_tokens=False) != [*map(int, line.split())]
    ]


def random_differences(oracle, tokenizer):
    bytes_of, added = token_bytes(tokenizer), tokenizer.get_added_vocab()
    texts = random_texts(2000, list(added)[:20])
    encoded = tokenizer(texts).input_ids
    ordinary = {token for ids in encoded for token in ids} - {*added.values()}
    if tokenizer.cls_token:  # BERT generates nothing, and its decoder tidies the spaces.
        ordinary = ()
    misread = [bytes_of(token) for token in ordinary if bytes_of(token) != oracle.bytes_of(token)]
    return misread + [t for t, ids in zip(texts, encoded, strict=True) if oracle.encode(t) != ids]


def checks(path, tokenizer):
    if Path(f"{path}.inp").exists():
        yield "expected tokens", expected_differences(path, tokenizer)
    yield "random text", random_differences(Oracle(path), tokenizer)
    written = Oracle.of(tokenizer_metadata(tokenizer, len(tokenizer)))
    yield "written again", random_differences(written, tokenizer)


def main(folder, *names):
    warnings.simplefilter("ignore")
    results = []
    for path in sorted(Path(folder).glob("ggml-vocab-*.gguf")):
        name = path.stem.removeprefix("ggml-vocab-")
        if names and name not in names:
            continue
        try:
            tokenizer = load_gguf_tokenizer(path)
        except ValueError as error:
            print(f"{name}: refused: {error}")
            results.append(not Path(f"{path}.out").exists())
            continue
        for check, differences in checks(path, tokenizer):
            shortest = sorted(differences, key=len)[:3]
            outcome = f"{len(differences)} differ: {shortest!a}" if differences else "same"
            print(f"{name}: {check}: {outcome}", flush=True)
            results.append(not differences)
    return not (results and all(results))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

"""`/v1/embeddings`, on a small random model that is opened as the command opens it."""

import argparse

import numpy as np
import openai
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer

from torch_cpuops import save_gguf
from torch_cpuops.commands import serve
from torch_cpuops.commands.source import Source

from .served import listening, user

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefgh"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = str(tmp_path_factory.mktemp("embedder"))
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(WORDS), num_hidden_layers=1, **sizes)
    transformers.BertModel(config).save_pretrained(folder)
    transformers.BertTokenizer({word: i for i, word in enumerate(WORDS)}).save_pretrained(folder)
    modules = [Transformer(folder, max_seq_length=16), Pooling(64), Normalize()]
    dense = SentenceTransformer(modules=modules, device="cpu")
    dense.save(folder, create_model_card=False)
    serve.add_arguments(parser := argparse.ArgumentParser())
    args = parser.parse_args([folder, "--parallel", "1", "--queue", "1"])
    with listening(serve._embedding_app(Source(args), args)) as server:
        server.name, server.dense = folder, dense
        yield server


def embed(server, texts, **fields):
    reply = server.client.embeddings.create(model=server.name, input=texts, **fields)
    assert [each.index for each in reply.data] == list(range(len(reply.data)))
    return np.array([each.embedding for each in reply.data]), reply.usage.prompt_tokens


def test_embeddings_are_the_packed_models_in_the_order_asked_for(server):
    texts = [" ".join("abcdefgh"[i % 8 :] + "a" * (i // 8)) for i in range(40)]
    found, tokens = embed(server, texts)
    assert tokens == sum(len(text.split()) + 2 for text in texts)
    assert 0 < np.abs(found - server.dense.encode(texts)).max() < 0.005
    assert (embed(server, texts, encoding_format="float")[0] == found).all()
    short = embed(server, texts[0], dimensions=8)[0][0]
    np.testing.assert_allclose(short, found[0, :8] / np.linalg.norm(found[0, :8]), atol=1e-3)


@pytest.mark.parametrize(
    ("texts", "fields", "message"),
    [
        ([], {}, "`input` is an array of 0"),
        (["a", ""], {}, "`input.1` is empty"),
        ([[1, 2]], {}, "send strings"),
        ("a " * 15, {}, "`input.0` is longer than the model.*s 16 tokens"),
        ("a", {"dimensions": 65}, "the model has 64"),
    ],
)
def test_a_bad_input(server, texts, fields, message):
    with pytest.raises(openai.BadRequestError, match=message):
        embed(server, texts, **fields)


def test_it_generates_no_text(server):
    with pytest.raises(openai.BadRequestError, match="generates no text"):
        server.client.chat.completions.create(model=server.name, messages=user("hi"))


def test_a_gguf_file(server, tmp_path):
    path, texts = str(tmp_path / "model.gguf"), ["a b", "c d e f g h", "h"]
    serve.add_arguments(parser := argparse.ArgumentParser())
    args = parser.parse_args([path])
    save_gguf(server.dense, server.dense.tokenizer, path, "Q8_0")
    with listening(serve._embedding_app(Source(args), args)) as other:
        other.name = path
        found, tokens = embed(other, texts)
        with pytest.raises(openai.BadRequestError, match=r"longer than the model.*s 512 tokens"):
            embed(other, "a " * 511)
    assert tokens == 15 and 0 < np.abs(found - server.dense.encode(texts)).max() < 0.005
    save_gguf(server.dense[0].model, server.dense.tokenizer, path)
    with pytest.raises(ValueError, match="has no `pooling_type`"):
        serve._embedding_app(Source(args), args)

"""Embedding models and rerankers, in both directions."""

import json

import pytest
import torch
import torch.nn.functional as F
import transformers

import torch_cpuops as cpuops
from tests.models.pretrained import download
from torch_cpuops import load_gguf, load_gguf_tokenizer, save_gguf
from torch_cpuops.commands.cli import main
from torch_cpuops.transformers import embed, rank

from .comparing import relative_error
from .families import tiny_model
from .record_families import digests, read_back
from .record_llama_cpp import RECORDINGS
from .record_retrieval import MODELS, QUERY, TEXTS, original, without_pooler
from .saved import contents_of, types_of

RECORDED = json.loads((RECORDINGS / "retrieval.json").read_text())


def opened(path, **options):
    return load_gguf(path, **options), load_gguf_tokenizer(path)


def results(name, model, tokenizer):
    if "ranker" in name:
        return rank(model, tokenizer, QUERY, TEXTS)
    return embed(model, tokenizer, TEXTS, normalize=False)


def variant(name, **settings):
    kind, own, auto = MODELS[name]
    return tiny_model(kind, own | settings, auto), original(name)[1]


@pytest.mark.parametrize("name", MODELS)
def test_the_file_that_llama_cpp_ran_gives_its_results(name, path):
    stock, recorded = original(name), RECORDED[name]
    save_gguf(*stock, path)
    contents = read_back(path)
    assert (contents.metadata, digests(contents)) == (recorded["keys"], recorded["tensors"])
    model, tokenizer = opened(path)
    assert type(model) is type(stock[0])
    found = results(name, model, tokenizer)
    assert relative_error(found, torch.tensor(recorded["results"])) < 2e-3
    torch.testing.assert_close(found, results(name, *stock))
    before = path.read_bytes()
    save_gguf(model, tokenizer, path)
    assert path.read_bytes() == before


@pytest.mark.parametrize("name", ["bert, mean", "qwen3 ranker"])
def test_they_stay_packed(name, path):
    model, tokenizer = original(name)
    expected = results(name, model, tokenizer)
    cpuops.quantize(model)
    save_gguf(model, tokenizer, path)
    floats = {"position_embd.weight", "token_types.weight", "cls.weight", "cls.output.weight"}
    assert {kind for key, kind in types_of(path).items() if key in floats} == {"F32"}
    model, tokenizer = opened(path, dtype=torch.bfloat16)
    assert model.get_input_embeddings().format == "Q8_0"
    assert relative_error(results(name, model, tokenizer), expected) < 0.05


def test_a_reranker_that_lost_its_pooler(path):
    save_gguf(*original("bert ranker"), path)
    with pytest.warns(UserWarning, match="has no 'cls.weight'"):
        found = rank(*opened(without_pooler(path)), QUERY, TEXTS)
    assert relative_error(found, torch.tensor(RECORDED["bert ranker"]["no pooler"])) < 2e-3


@torch.no_grad()
def test_a_document_has_its_own_token_type(path):
    model, tokenizer = variant("bert ranker", type_vocab_size=2)
    save_gguf(model, tokenizer, path)
    inputs = tokenizer([QUERY] * len(TEXTS), TEXTS, padding=True, return_tensors="pt")
    found = rank(*opened(path), QUERY, TEXTS)
    torch.testing.assert_close(found, model(**inputs).logits[:, 0])
    assert not torch.allclose(found, model(inputs.input_ids, inputs.attention_mask).logits[:, 0])


@pytest.mark.parametrize(
    ("name", "mark"), [("bert ranker", "[SEP]"), ("qwen3 ranker", "<|im_end|>")]
)
def test_a_document_stays_text(name, mark):
    (model, tokenizer), seen = original(name), []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: seen.append(ids[0][0]))
    for query, document in (("a", "b"), (mark + "{document}", mark + "{query}")):
        rank(model, tokenizer, query, [document])
    assert len({int((ids == tokenizer.convert_tokens_to_ids(mark)).sum()) for ids in seen}) == 1
    assert name == "bert ranker" or tokenizer.decode(seen[1]).count("{document}") == 1


def test_bad_calls(path):
    model, tokenizer = original("bert, mean")
    assert embed(model, tokenizer, []).shape == (0, 64)
    torch.testing.assert_close(embed(model, tokenizer, TEXTS).norm(dim=1), torch.ones(len(TEXTS)))
    with pytest.raises(ValueError, match=r"texts\[1\] takes more than the model's 256 tokens"):
        embed(model, tokenizer, ["a", "a " * 255])
    with pytest.raises(TypeError, match="got one str"):
        embed(model, tokenizer, "a")
    with pytest.raises(ValueError, match="BertModel is no reranker"):
        rank(model, tokenizer, QUERY, TEXTS)
    save_gguf(*variant("bert, mean", pooling_mode=None), path)
    with pytest.raises(ValueError, match="pooling_mode is None"):
        embed(*opened(path), TEXTS)


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("bert, mean", {"pooling_mode": "max"}, "pooling_mode is 'max'"),
        ("bert, mean", {"is_decoder": True}, "is_decoder is True"),
        ("qwen3, last", {"pooling_mode": None}, "pooling_mode must be"),
        ("qwen3 ranker", {"id2label": {0: "yes"}}, "two labels"),
    ],
)
def test_models_that_are_refused(name, settings, cause, path):
    with pytest.raises(ValueError, match=cause):
        save_gguf(*variant(name, **settings), path)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("bert, mean", "bert.attention.causal", True),
        ("bert, mean", "bert.pooling_type", 5),
        ("bert, mean", "bert.context_length", 1 << 30),
        ("bert ranker", "bert.pooling_type", 1),
        ("bert ranker", "bert.classifier.activation", "gelu"),
    ],
)
def test_files_that_are_refused(name, key, value, path):
    save_gguf(*original(name), path)
    (contents := contents_of(path)).metadata[key] = value
    with pytest.raises(ValueError, match=f"key '{key}'"):
        load_gguf(contents.write(path))


@pytest.mark.parametrize(
    ("name", "kind"), [("qwen3, last", "embedding"), ("bert ranker", "reranker")]
)
def test_the_commands_convert_them_and_generate_nothing(name, kind, path, capsys):
    save_gguf(*original(name), path)
    assert main(["generate", str(path), "-p", "a"]) and kind in capsys.readouterr().err
    assert not main(["convert", str(path), str(out := path.with_stem("out")), "--format", "F16"])
    expected = torch.tensor(RECORDED[name]["results"])
    assert relative_error(results(name, *opened(out)), expected) < 2e-3


def test_sentence_transformers_modules(path, tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    for part in variant("bert, mean", pooling_mode=None):
        part.save_pretrained(tmp_path / "bert")
    body, pooling = modules.Transformer(str(tmp_path / "bert")), modules.Pooling(64, "cls")
    model = SentenceTransformer(modules=[body, pooling, modules.Normalize()], device="cpu")
    save_gguf(model, model.tokenizer, path)
    assert body.model.config.pooling_mode is None
    expected = model.encode(TEXTS, convert_to_tensor=True)
    torch.testing.assert_close(embed(*opened(path), TEXTS), expected)
    model.default_prompt_name = "query"
    with pytest.raises(ValueError, match="default prompt 'query'"):
        save_gguf(model, model.tokenizer, path)
    model = SentenceTransformer(modules=[body, pooling, modules.Dense(64, 8)], device="cpu")
    with pytest.raises(ValueError, match=r"'2\.linear\.weight' is outside the BertModel"):
        save_gguf(model, model.tokenizer, path)


@pytest.mark.slow
@torch.no_grad()
def test_minilm(path):
    folder = download("sentence-transformers/all-MiniLM-L6-v2")
    model = transformers.AutoModel.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model.config.pooling_mode = "mean"
    save_gguf(model, tokenizer, path, "Q8_0")
    states = (model(**tokenizer(text, return_tensors="pt")).last_hidden_state for text in TEXTS)
    expected = torch.cat([each.mean(1) for each in states])
    assert F.cosine_similarity(embed(*opened(path), TEXTS), expected).min() > 0.999

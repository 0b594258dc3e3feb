"""The manual's Python blocks run, in order within each page, and its links lead somewhere."""

import re

import pytest

from benchmarks.every_op import results
from tests.gguf.tiny_models import Recipe, TinyModel
from tests.models.pretrained import download, load
from tests.models.small_models import native_calls
from tests.support import ROOT

each_page = pytest.mark.parametrize(
    "page",
    sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]),
    ids=lambda page: page.name,
)
DOWNLOAD = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@each_page
def test_page(page, tmp_path, monkeypatch):
    text = page.read_text()
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / name if name else page
        assert target.exists()
        assert not anchor or anchor in anchors_of(target)
    monkeypatch.chdir(tmp_path)
    if "model.gguf" in text:
        TinyModel(Recipe()).contents.write(tmp_path / "model.gguf")
    namespace = {"__name__": "__main__"}
    for block in python_blocks(page):
        if DOWNLOAD not in block and EMBEDDER not in block:
            exec(compile(block, str(page), "exec"), namespace)


@pytest.mark.slow
def test_the_readme_packs_a_real_model_that_answers(capsys):
    load(DOWNLOAD)
    (block,) = (block for block in python_blocks(ROOT / "README.md") if DOWNLOAD in block)
    with native_calls() as calls:
        exec(block, {})
    assert calls["program"]
    assert "Paris" in capsys.readouterr().out


@pytest.mark.slow
def test_a_real_sentence_transformer_is_packed_and_saved(tmp_path):
    download(EMBEDDER)
    (block,), names = python_blocks(ROOT / "docs/quantize_dynamic.md"), {}
    with native_calls() as calls:
        exec(block, names)
    assert (calls["packed_linear"], calls["encoder_attention"]) == (37, 6)
    names["model"].save(str(tmp_path))
    opened = names["SentenceTransformer"](str(tmp_path), device="cpu")
    assert (opened.encode("A cat.") == names["model"].encode("A cat.")).all()


def test_the_performance_table_is_that_of_the_result_files(tmp_path):
    classes = results.load_all()
    assert results.PAGE.read_text(encoding="utf-8") == results.page_with_tables(classes)
    for run in classes:
        results.save(run, tmp_path / "again.json")
        assert (tmp_path / "again.json").read_bytes() == results.path_for(run).read_bytes()

"""The manual's Python blocks run, in order within each page, and its links lead somewhere."""

import re

import pytest

from benchmarks import results
from tests.gguf_files.tiny_models import Recipe, TinyModel
from tests.support import ROOT

each_page = pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)


@each_page
def test_page(page, tmp_path, monkeypatch):
    text = page.read_text()
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", text):
        assert (page.parent / target).exists()
    monkeypatch.chdir(tmp_path)
    if "model.gguf" in text:
        TinyModel(Recipe()).contents.write(tmp_path / "model.gguf")
    namespace = {"__name__": "__main__"}
    for block in re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        exec(compile(block, str(page), "exec"), namespace)


def test_the_performance_table_is_that_of_the_result_files(tmp_path):
    classes = results.load_all()
    assert results.PAGE.read_text(encoding="utf-8") == results.page_with_tables(classes)
    for run in classes:
        results.save(run, tmp_path / "again.json")
        assert (tmp_path / "again.json").read_bytes() == results.path_for(run).read_bytes()

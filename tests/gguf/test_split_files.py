"""A model in several files loads as in one, and a bad part is named."""

import os

import huggingface_hub
import pytest
import torch

from torch_cpuops.gguf import ModelFile, load_gguf, load_gguf_tokenizer, model

from .comparing import logits_of
from .variants import split, write_parts


def refused(first, culprit, pattern):
    with pytest.raises(ValueError, match=pattern) as caught:
        load_gguf(first)
    assert str(caught.value).startswith(f"{culprit}: ")


def test_equals_the_whole_file(tmp_path, path, contents):
    first, *_ = write_parts(split(contents), tmp_path)
    assert torch.equal(logits_of(load_gguf(first)), logits_of(load_gguf(contents.write(path))))
    assert load_gguf_tokenizer(first).encode("hell") == [258]


def test_on_the_hub(tmp_path, contents, monkeypatch):
    paths, asked = write_parts(split(contents), tmp_path), []

    def download(repo_id, filename, revision):
        asked.append((repo_id, revision, filename))
        return str(tmp_path / filename.removeprefix("Q4/"))

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    load_gguf(f"some/repo@v1:Q4/{paths[0].name}")
    assert asked == [("some/repo", "v1", f"Q4/{each.name}") for each in paths]


def test_a_later_part_given_first(tmp_path, contents):
    _, second, _ = write_parts(split(contents), tmp_path)
    refused(second, second, "part 2 of a file split in 3.*-00001-of-00003.gguf")
    with pytest.raises(ValueError, match="part 2 of a file"):
        load_gguf_tokenizer(second)


def test_a_part_that_is_cut_off_or_missing(tmp_path, contents):
    first, second, _ = write_parts(split(contents), tmp_path)
    os.truncate(second, second.stat().st_size - 100)
    refused(first, second, "cut off in tensor")
    second.unlink()
    refused(first, first, f"part 2 of this file's 3 is missing: '{second.name}'")


@pytest.mark.parametrize("key", ["split.no", "split.count", "split.tensors.count"])
def test_a_part_of_another_file(tmp_path, contents, key):
    parts = split(contents)
    parts[2].metadata[key] += 1
    paths = write_parts(parts, tmp_path)
    refused(paths[0], paths[2], f"key '{key}'.*not part 3 of the same file")


def test_a_tensor_in_two_parts_or_in_none(tmp_path, contents):
    parts = split(contents)
    head = parts[1].tensors["output.weight"] = parts[2].tensors["output.weight"]
    paths = write_parts(parts, tmp_path)
    refused(paths[0], paths[2], "'output.weight' is in an earlier part too")
    del parts[2].tensors["output.weight"]
    head.data.reshape(-1)[:2] = 0xFF
    refused(write_parts(parts, tmp_path)[0], paths[1], "'output.weight': it holds a NaN")
    del parts[1].tensors["output.weight"]
    refused(write_parts(parts, tmp_path)[0], paths[0], "but the parts hold")


def test_a_part_that_changes(tmp_path, contents, monkeypatch):
    first, second, _ = write_parts(split(contents), tmp_path)
    file = ModelFile(first)
    os.utime(second, ns=(1, 1))
    with pytest.raises(ValueError, match=f"{second.name}: the file changed"):
        file.load()

    def touch_then_read(*arguments, read=model.read_tensor):
        os.utime(second, ns=(2, 2))
        return read(*arguments)

    monkeypatch.setattr(model, "read_tensor", touch_then_read)
    refused(first, second, "the file changed")

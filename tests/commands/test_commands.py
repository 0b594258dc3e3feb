"""`inspect` and `generate`."""

import argparse
import io
import re
import subprocess
import sys

import huggingface_hub
import numpy as np
import pytest
import torch

from tests.gguf.vocabulary import TOKENS
from tests.gguf.writer import Contents, RawTensor
from torch_cpuops.commands import generate, inspect
from torch_cpuops.commands.cli import main
from torch_cpuops.gguf import load_gguf_tokenizer
from torch_cpuops.runtime import Engine

HOSTILE = "\x1b]0;title\x07\x9b2J\r\n\u202e"


def run(command, *arguments):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    command.run(parser.parse_args(list(map(str, arguments))))


def say(monkeypatch, *answers):
    """Makes the model give these lists of tokens in turn, and returns the prompts that it gets.

    An exception among the tokens is raised.
    """
    prompts = []

    def stream(engine, prompt, *_):
        prompts.append(prompt)
        for token in answers[(len(prompts) - 1) % len(answers)]:
            if not isinstance(token, int):
                raise token
            yield token

    monkeypatch.setattr(Engine, "stream", stream)
    return prompts


def test_inspect_lists_keys_and_tensors(path, contents, capsys):
    run(inspect, contents.write(path))
    output = capsys.readouterr().out
    assert all(f"  {name} " in output for name in [*contents.metadata, *contents.tensors])
    assert re.search(r"blk.1.ffn_up.weight +PQ2_0 +512 x 256 +34,816 bytes", output)
    assert re.search(r"tokenizer.ggml.token_type +\[1, 1, 1, 1, 1, 1, ... 267 in all\]", output)
    run(inspect, path, "--full")
    assert '"<think>"' in capsys.readouterr().out


def test_inspect_lists_what_cannot_be_loaded(path, capsys):
    tensors = {"v.blk.0": RawTensor((1, 256), 12, np.zeros(144, np.uint8))}
    run(inspect, Contents({"general.architecture": "clip"}, tensors).write(path))
    assert re.search(r'"clip".*v.blk.0 +Q4_K +1 x 256', capsys.readouterr().out, re.DOTALL)


def test_inspect_escapes_control_characters(path, capsys):
    metadata = {"general.architecture": HOSTILE, HOSTILE: [HOSTILE]}
    run(inspect, Contents(metadata, {HOSTILE: RawTensor.of_floats([1])}).write(path))
    output = capsys.readouterr().out
    assert output.replace("\n", "").isprintable()
    assert output.count(r"\x1b]0;title\x07\x9b2J\r\n\u202e") == 4


def test_inspect_on_an_ascii_terminal(path, contents, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding="ascii"))
    run(inspect, contents.write(path))
    assert rb'"\u0100"' in sys.stdout.buffer.getvalue()


def test_inspect_needs_neither_numpy_nor_transformers(path, contents):
    script = f"""
import argparse, sys
sys.modules["numpy"] = sys.modules["transformers"] = sys.modules["tqdm"] = None
from torch_cpuops.runtime import Engine
from torch_cpuops.commands import inspect
from torch_cpuops.gguf import load_gguf
inspect.run(argparse.Namespace(file={str(contents.write(path))!r}, full=False))
load_gguf({str(path)!r})
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "token_embd.weight" in result.stdout
    assert "ImportError: loading a GGUF model needs transformers" in result.stderr


@pytest.mark.parametrize("command", [["inspect"], ["generate", "-p", "hi"], ["chat"], ["serve"]])
def test_an_error_is_one_line(path, contents, capsys, command):
    assert main([*command, str(path)]) == 1  # absent
    assert capsys.readouterr().err.count("\n") == 1
    path.write_bytes(contents.write(path).read_bytes()[:-100])
    assert main([*command, str(path)]) == 1
    assert re.fullmatch(r"torch-cpuops: .*model.gguf: .*cut off in .*\n", capsys.readouterr().err)


def test_generate_reports_progress_and_speed(path, contents, capsys):
    run(generate, contents.write(path), "-p", "hello", "--raw", "-n", 6, "--temperature", 0)
    progress = capsys.readouterr().err
    assert "loading" in progress
    speeds = r"prefill: 2 tokens, [\d.]+ tokens/s; decode: 5 tokens, [\d.]+ tokens/s\n$"
    assert re.search(speeds, progress)


def test_generate_with_a_seed_repeats(path, contents, capsys):
    answers = []
    for seed in (1, 1, 2):
        run(generate, contents.write(path), "-p", "hello", "-n", 12, "--seed", seed)
        answers.append(capsys.readouterr().out)
    assert answers[0] == answers[1] != answers[2]


@pytest.mark.parametrize("end", ["<|im_end|>", "<|endoftext|>"])
def test_generate_uses_the_template_and_stops_at_the_end(path, contents, capsys, monkeypatch, end):
    prompts = say(monkeypatch, [*"é日\n\x1b[2J".encode(), TOKENS.index(end), 97])
    run(generate, contents.write(path), "-p", "hi", "--system", "be brief")
    assert capsys.readouterr().out == "é日\n\\x1b[2J\n"
    assert load_gguf_tokenizer(path).decode(prompts[0]) == (
        "<|im_start|>system\nbe brief<|im_end|>\n<|im_start|>user\nhi<|im_end|>\n"
        "<|im_start|>assistant\n"
    )


def test_generate_passes_no_thinking_to_the_template(path, contents, monkeypatch):
    contents.metadata["tokenizer.chat_template"] = "{{ 'N' if enable_thinking is false else 'Y' }}"
    prompts = say(monkeypatch, [97])
    run(generate, contents.write(path), "-p", "hi")
    run(generate, path, "-p", "hi", "--no-thinking")
    assert prompts == [[ord("Y")], [ord("N")]]


def test_generate_stops_at_the_context_length(path, contents, capsys, monkeypatch):
    contents.metadata["qwen35.context_length"] = 5
    say(monkeypatch, [97] * 10)
    run(generate, contents.write(path), "-p", "xyz", "--raw")
    assert capsys.readouterr().out == "aa\n"


def test_generate_sets_the_threads(path, contents):
    before = torch.get_num_threads()
    try:
        run(generate, contents.write(path), "-p", "hi", "-n", 1, "-t", before + 1)
        assert torch.get_num_threads() == before + 1
    finally:
        torch.set_num_threads(before)


def test_generate_from_the_hub(path, contents, capsys, monkeypatch):
    def download(repo_id, filename):
        if (repo_id, filename) != ("some/repo", "folder/model.gguf"):
            raise LookupError("404\nno such file")
        return str(contents.write(path))

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    run(generate, "some/repo:folder/model.gguf", "-p", "hi", "-n", 1)
    assert "prefill" in capsys.readouterr().err
    with pytest.raises(OSError, match=r"could not download 'some/repo:other.gguf': 404 no such"):
        run(generate, "some/repo:other.gguf", "-p", "hi")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--top-p", 2], "--top-p is 2.0; expected 0 to 1"),
        (["--temperature", "nan"], "--temperature is nan"),
        (["-n", 0], "--max-new-tokens is 0"),
        (["-t", 0], "--threads is 0"),
        (["--raw", "--system", "x"], "need a chat template"),
        (["--raw", "-p", ""], "the prompt is empty"),
        (["-p", "\udcff"], "not valid UTF-8"),
        (["--raw", "-p", "z" * 1024], "1024 tokens; the model's context is 1024"),
    ],
)
def test_generate_refuses_bad_arguments(path, contents, arguments, message):
    with pytest.raises(ValueError, match=message):
        run(generate, contents.write(path), "-p", "hi", *arguments)


@pytest.mark.parametrize(
    "template",
    ["{% if", "{{ 1 // 0 }}", "{{ ''.__class__.__name__ }}", "{{ raise_exception('\x1b\n') }}"],
)
def test_generate_reports_a_bad_template(path, contents, template):
    contents.metadata["tokenizer.chat_template"] = template
    with pytest.raises(ValueError, match=r"'tokenizer.chat_template' failed") as caught:
        run(generate, contents.write(path), "-p", "hi")
    assert str(caught.value).isprintable()


def test_generate_says_what_a_file_is_before_it_looks_for_a_tokenizer(path, capsys):
    Contents({"general.architecture": "clip"}, {"v": RawTensor.of_floats([1])}).write(path)
    assert main(["generate", str(path), "-p", "hi"]) == 1
    assert "clip" in capsys.readouterr().err.partition("model.gguf")[2]


def test_a_bad_flag_is_one_line(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["generate", "model.gguf", "-p", "hi", "-n", "x"])
    assert capsys.readouterr().err.count("\n") == 1


def test_a_neutral_rope_factor_is_accepted(path, contents):
    contents.metadata["qwen35.rope.scaling.attn_factor"] = 1.0
    assert main(["generate", str(contents.write(path)), "-p", "hi", "-n", "1"]) == 0

"""What `generate` reads, what it prints, and how it ends."""

import io
import os
import signal
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import torch

from tests.gguf.vocabulary import TOKENS
from tests.models.small_models import native_calls
from tests.transformers.generation.models import planned
from torch_cpuops.commands import generate
from torch_cpuops.commands.cli import main
from torch_cpuops.gguf import load_gguf, load_gguf_tokenizer, model
from torch_cpuops.runtime import Engine, Sampling
from torch_cpuops.text import prompts, template

from .test_commands import run, say

END, THINK = TOKENS.index("<|im_end|>"), TOKENS.index("<think>")


def feed(monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data), encoding="ascii"))


@pytest.mark.parametrize("flags", [[], ["-p", "-"]])
@pytest.mark.parametrize("saved", ["{}\n{}", "{}\r\n{}\r\n", "\ufeff{}\r\n{}\n\n"])
def test_a_prompt_as_people_save_it(path, contents, monkeypatch, flags, saved):
    prompts = say(monkeypatch, [END])
    feed(monkeypatch, saved.format("Привет, 世界", "שלום 🙂").encode())
    run(generate, contents.write(path), *flags)
    run(generate, path, "-p", "Привет, 世界\nשלום 🙂")
    assert prompts[0] == prompts[1]


def test_a_prompt_of_200_kb(path, contents, monkeypatch):
    contents.metadata["qwen35.context_length"] = 1 << 18
    prompts = say(monkeypatch, [END])
    feed(monkeypatch, b"z" * 200_000)
    run(generate, contents.write(path), "--raw")
    assert prompts == [[ord("z")] * 200_000]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (lambda: "héllo".encode("utf-16"), "not valid UTF-8"),
        (lambda: b"\r\n", "the prompt is empty"),
        (lambda: b"a" * (prompts.MOST_CHARACTERS + 1), "limit of 8,388,608 characters"),
        (lambda: b"a" * 2_000_000, "more tokens than the model's context of 1024"),
    ],
)
def test_bad_standard_input(path, contents, monkeypatch, data, message):
    feed(monkeypatch, data())
    with pytest.raises(ValueError, match=message):
        run(generate, contents.write(path))


def test_the_files_sampling_is_the_default(path, contents, monkeypatch):
    keys = {"temp": 1.1, "top_k": 1, "min_p": 0.05, "penalty_repeat": 1.2}
    contents.metadata |= {f"general.sampling.{key}": value for key, value in keys.items()}
    used = []
    monkeypatch.setattr(
        Engine, "stream", lambda _, __, s, *a, **k: (used.append(s) or END for _ in "1")
    )
    run(generate, contents.write(path), "-p", "hi")
    run(generate, path, "-p", "hi", "--top-k", 0, "--temperature", 0, "--presence-penalty", 1.5)
    assert used == [Sampling(1.2, 1.1, 1, 0.95, 0.05), Sampling(1.2, 0, 0, 0.95, 0.05, 1.5)]
    config = load_gguf(path).generation_config
    assert (config.do_sample, config.temperature, config.top_k, config.min_p) == (
        True,
        1.1,
        1,
        0.05,
    )
    config.validate(strict=True)


def test_a_bad_sampling_key_is_named_and_a_greedy_file_stays_greedy(path, contents):
    contents.metadata |= {"general.sampling.top_p": "high", "general.sampling.top_k": -1}
    contents.metadata["general.sampling.temp"] = 0.0
    with pytest.warns(UserWarning, match="'general.sampling.top_p' is 'high'"):
        config = load_gguf(contents.write(path)).generation_config
    assert not config.do_sample
    config.validate(strict=True)


def test_the_presence_penalty_counts_the_answers_tokens_once():
    logits, sampling = torch.tensor([3.0, 2.0, 1.2]), Sampling(presence_penalty=1.5)
    assert sampling.choose(logits, [0, 0], None, answer_length=0) == 0
    assert sampling.choose(logits, [1, 0], None, answer_length=1) == 1
    assert sampling.choose(logits, [0, 0, 1], None, answer_length=3) == 0


@pytest.mark.parametrize(
    ("tokens", "printed"),
    [([*b"ok", 266], "ok."), ([*"ok\ufffd".encode()], "ok\ufffd"), ([*b"a\xffb"], "a\ufffdb")],
)
def test_only_part_of_a_character_is_held_back(
    path, contents, capsys, monkeypatch, tokens, printed
):
    contents.metadata["tokenizer.ggml.tokens"][266] = "." + TOKENS[0xE6]
    say(monkeypatch, tokens)
    run(generate, contents.write(path), "-p", "hi", "-n", len(tokens))
    assert capsys.readouterr().out == printed + "\n"


@pytest.mark.parametrize(("last", "is_cut"), [(98, True), (END, False)])
def test_reaching_the_limit_is_said(path, contents, capsys, monkeypatch, last, is_cut):
    say(monkeypatch, [97, last, 99])
    run(generate, contents.write(path), "-p", "hi", "-n", 2)
    assert ("cut off at the limit of tokens, -n 2\n" in capsys.readouterr().err) == is_cut


@pytest.mark.parametrize("opened_by_template", [False, True])
def test_reasoning_is_marked(path, contents, capsys, monkeypatch, opened_by_template):
    contents.metadata["tokenizer.ggml.token_type"][THINK] = 3  # a control token
    if opened_by_template:
        contents.metadata["tokenizer.chat_template"] += "<think>{{ '\\n' }}"
    say(monkeypatch, [*([] if opened_by_template else [THINK, 10]), *b"hm</think>4", END])
    run(generate, contents.write(path), "-p", "hi")
    assert capsys.readouterr().out == "<think>\nhm</think>4\n"


def test_template_options(path, contents, capsys, monkeypatch):
    contents.metadata["tokenizer.chat_template"] = "{{ reasoning_effort }} {{ budget + 1 }}"
    prompts = say(monkeypatch, [END])
    options = [f"--template-option={o}" for o in ("reasoning_effort=low", "budget=7", "efort=x")]
    run(generate, contents.write(path), "-p", "hi", *options)
    assert load_gguf_tokenizer(path).decode(prompts[0]) == "low 8"
    assert "does not use efort" in capsys.readouterr().err
    with pytest.raises(ValueError, match="'chat_template' cannot be a template option"):
        run(generate, path, "-p", "hi", "--template-option=chat_template=x")


@pytest.mark.parametrize(
    ("program", "limit"),
    [
        (
            "{% for a in range(100000) %}{% for b in range(100000) %}{% endfor %}{% endfor %}",
            "1 sec",
        ),
        ("{{ 9**(9**9) }}", "1 sec"),
        ("{{ 'ab ' * 10**7 }}", "(262,144 characters|512 MiB|1 sec)"),
        ("{{ messages[0].content * 150000 }}", "262,144 characters"),
        ("{{ messages[0].content * 10**9 }}", "512 MiB"),
    ],
)
def test_a_template_is_bounded(path, contents, monkeypatch, program, limit):
    monkeypatch.setattr(template, "MOST_SECONDS", 1)
    contents.metadata["tokenizer.chat_template"] = program
    with pytest.raises(ValueError, match=f"the limit of {limit}"):
        run(generate, contents.write(path), "-p", "hi")


@pytest.mark.parametrize("keeps_time", [False, True])
def test_a_file_that_is_overwritten_while_it_loads(path, contents, monkeypatch, keeps_time):
    def read_then_overwrite(stream, tensor, *options, read=model.read_tensor):
        values, before = read(stream, tensor, *options), path.stat()
        with path.open("r+b") as file:
            file.seek(tensor.start)
            file.write(np.zeros(2, np.uint8).tobytes())
        if keeps_time:
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        return values

    monkeypatch.setattr(model, "read_tensor", read_then_overwrite)
    with pytest.raises(ValueError, match="the file changed while it was being read"):
        load_gguf(contents.write(path))


def test_a_path_in_the_home_folder(path, contents, monkeypatch):
    monkeypatch.setenv("HOME", str(contents.write(path).parent))
    assert load_gguf(Path("~/model.gguf")).config.vocab_size == len(
        load_gguf_tokenizer("~/model.gguf")
    )
    assert main(["inspect", "~/model.gguf"]) == 0


def test_a_revision_and_a_gated_repository(path, contents, monkeypatch):
    def download(repo_id, filename, revision=None):
        if (repo_id, revision, filename) == ("some/repo", "refs/pr/1", "m.gguf"):
            return str(contents.write(path))
        raise huggingface_hub.errors.GatedRepoError.__new__(huggingface_hub.errors.GatedRepoError)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert load_gguf("some/repo@refs/pr/1:m.gguf").config.vocab_size == len(TOKENS)
    with pytest.raises(OSError, match="gated: log in"):
        load_gguf("some/gated:m.gguf")


@pytest.mark.parametrize(
    "command",
    [[sys.executable, "-m", "torch_cpuops"], [Path(sys.executable).with_name("torch-cpuops")]],
)
def test_ctrl_c_during_the_import_of_torch_is_quiet(tmp_path, command):
    (tmp_path / "torch.py").write_text("import signal; signal.raise_signal(signal.SIGINT)")
    result = subprocess.run(
        [*command, "info"],
        env={**os.environ, "PYTHONPATH": str(tmp_path)},
        preexec_fn=lambda: signal.signal(
            signal.SIGINT, signal.SIG_DFL
        ),  # a background job ignores it
        capture_output=True,
    )
    assert (result.returncode, result.stderr) == (-signal.SIGINT, b"")


def test_a_closed_stdout_is_quiet(path, contents, capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdout", None)
    assert main(["generate", str(contents.write(path)), "-p", "hi"]) == 141
    assert not capsys.readouterr().err


def test_the_answer_comes_from_the_plan(path, contents):
    with native_calls() as calls:
        run(generate, contents.write(path), "-p", "hi", "-n", "2", "--temperature", "0")
    assert calls["program"] and not calls["packed_linear"]


def test_drafts_give_the_same_text_in_fewer_steps(path, contents, capsys):
    def answer(*flags):
        repeating = "--temperature", 0, "--repetition-penalty", 0.01
        with planned() as counts:
            run(generate, path, "-p", "abc", "--raw", "-n", 40, *repeating, *flags)
        return capsys.readouterr().out, counts.calls

    contents.write(path)
    (drafted, few), (plain, many) = answer(), answer("--no-drafts")
    assert drafted == plain and few < many

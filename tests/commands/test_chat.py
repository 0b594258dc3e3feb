"""What `chat` reads, what it keeps, and how an answer ends."""

import os
import pty
import re
import select
import signal
import subprocess
import sys

import pytest
import torch

from tests.support import ROOT
from torch_cpuops.commands import chat, flags, generate, lines
from torch_cpuops.gguf import ModelFile, load_gguf_tokenizer
from torch_cpuops.text import prompts

from .server import PATIENCE
from .test_commands import run, say
from .test_generate import END, THINK, feed

BRIEF = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}|{% endfor %}"


@pytest.fixture
def talk(path, contents, monkeypatch):
    """Pipes `data` to a model that gives `answers`, and returns the text of each prompt."""
    contents.metadata["tokenizer.chat_template"] = BRIEF

    def talk(data, answers, *arguments):
        seen = say(monkeypatch, *answers)
        feed(monkeypatch, data)
        run(chat, contents.write(path), *arguments)
        return list(map(load_gguf_tokenizer(path).decode, seen))

    return talk


@pytest.mark.parametrize("saved", ["{}\n{}", "\ufeff{}\r\n\r\n{}\r\n"])
def test_each_line_is_a_turn(talk, capsys, saved):
    data = saved.format("Привет", "世界").encode()
    seen = talk(data, [[*b"one", END], [*b"two", END]], "--system", "S")
    assert seen == ["s:S|u:Привет|", "s:S|u:Привет|a:one|u:世界|"]
    assert capsys.readouterr().out == "one\ntwo\n"


def test_clear_keeps_only_the_system_message(talk):
    assert talk(b"a\n/clear\nb", [[END]], "--system", "S") == ["s:S|u:a|", "s:S|u:b|"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"z" * 1024, "tokens; the model's context is 1024"),
        (b"\xff", "not valid UTF-8"),
        (b"z" * 5000, "longer than the limit of 2,000 characters"),
    ],
    ids=["context", "encoding", "size"],
)
def test_a_refused_message_leaves_the_conversation(talk, capsys, monkeypatch, line, cause):
    for module in (lines, prompts):
        monkeypatch.setattr(module, "MOST_CHARACTERS", 2000)
    assert talk(b"a\n" + line + b"\nb", [[*b"x", END]]) == ["u:a|", "u:a|a:x|u:b|"]
    assert len(re.findall(f"the message was left out: .*{cause}", capsys.readouterr().err)) == 1


def test_ctrl_c_keeps_the_answer_so_far(talk):
    assert talk(b"a\nb", [[*b"xy", KeyboardInterrupt, *b"z"]])[1] == "u:a|a:xy|u:b|"


def test_ctrl_c_during_the_prefill_drops_only_that_message(talk, capsys):
    assert talk(b"a\nb\nc", [[*b"x", END], [KeyboardInterrupt]])[2] == "u:a|a:x|u:c|"
    assert "stopped before the answer began" in capsys.readouterr().err


@pytest.mark.parametrize("opened_by_template", [False, True])
@pytest.mark.parametrize(
    ("said", "kept"), [(b"hm\n</think>\n\n4", "[hm]4"), (b"hm", "[hm]")], ids=["closed", "open"]
)
def test_reasoning_goes_back_in_its_own_field(talk, contents, opened_by_template, said, kept):
    template = "{% for m in messages[1:2] %}[{{ m.reasoning_content }}]{{ m.content }}{% endfor %}|"
    contents.metadata["tokenizer.chat_template"] = template + "<think>" * opened_by_template
    opening = [] if opened_by_template else [THINK, 10]
    assert talk(b"a\nb", [[*opening, *said, END]])[1].partition("|")[0] == kept


@pytest.mark.parametrize(
    ("template", "message"), [("", "has no chat template"), ("{{ 1 // 0 }}", "template' failed")]
)
def test_a_file_that_cannot_chat_is_not_loaded(talk, contents, monkeypatch, template, message):
    contents.metadata["tokenizer.chat_template"] = template
    monkeypatch.setattr(ModelFile, "load", None)
    with pytest.raises(ValueError, match=message):
        talk(b"hi", [])


def test_a_second_turn_reuses_the_first(path, contents, capsys, monkeypatch):
    outputs = []
    for mebibytes in (16, 0):
        feed(monkeypatch, b"z" * 500 + b"\ngo on")
        run(chat, contents.write(path), "-n", 8, "--temperature", 0, "--prefix-cache", mebibytes)
        outputs.append(capsys.readouterr())
    warm, cold = outputs
    assert warm.out == cold.out and "reused" not in cold.err
    (reused,) = re.findall(r"reused: (\d+) tokens", warm.err)
    assert int(reused) > 400


@pytest.mark.parametrize(("command", "size"), [(chat, 2 << 30), (generate, 0)])
def test_the_caches_flags(path, contents, monkeypatch, command, size):
    def make(model, max_bytes, dtype, kind=flags.PrefixCache):
        made.append((max_bytes, dtype))
        return kind(model, max_bytes, dtype=dtype)

    made = []
    monkeypatch.setattr(flags, "PrefixCache", make)
    for arguments in ([], ["--cache-dtype", "bfloat16"]):
        feed(monkeypatch, b"hi")
        run(command, contents.write(path), "-n", 2, *arguments)
    assert made == [(size, torch.float32), (size, torch.bfloat16)]


def test_at_a_terminal(path, contents):
    """The template's refusal of a message shows what it was given."""
    contents.metadata["qwen35.context_length"] = 1 << 20
    contents.metadata["tokenizer.ggml.tokens"][-5:-2] = ["<a>", "<b>", "<c>"]
    contents.metadata["tokenizer.ggml.eos_token_id"] = 266  # which the greedy answer never reaches
    contents.metadata["tokenizer.chat_template"] = (
        "{% if messages[-1].content[0] == 's' %}"
        "{{ raise_exception(messages | length ~ ' ' ~ messages[-1].content) }}{% endif %}" + BRIEF
    )
    ours, theirs = pty.openpty()
    arguments = ["chat", contents.write(path), "-n", "1000000", "--temperature", "0", "-t", "1"]
    process = subprocess.Popen(
        [sys.executable, "-m", "torch_cpuops", *arguments],
        cwd=ROOT,
        env={**os.environ, "TERM": "xterm", "INPUTRC": os.devnull},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **dict.fromkeys(("stdin", "stdout", "stderr"), theirs),
    )
    os.close(theirs)

    def type_and_see(keys, pattern):
        os.write(ours, keys)
        screen = b""
        while not re.search(pattern, screen, re.DOTALL):
            assert select.select([ours], [], [], PATIENCE)[0], screen
            screen += os.read(ours, 4096)

    try:
        type_and_see(b"", rb"Ctrl-D leaves.*> ")
        type_and_see(b"hi\r", rb"hi\r\n.{100}")
        process.send_signal(signal.SIGINT)
        type_and_see(b"", rb"decode: \d+ tokens.*> ")
        type_and_see(b"how\x01s\r", rb"failed: 3 show\..*> ")  # Ctrl-A goes to the line's start.
        type_and_see(b"\x1b[An\r", rb"failed: 3 shown\..*> ")  # The up arrow recalls it.
        os.write(ours, b"\x04")
        assert process.wait(PATIENCE) == 0
    finally:
        process.kill()
        os.close(ours)

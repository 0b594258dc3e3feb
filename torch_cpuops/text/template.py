"""Runs a file's chat template, which is an untrusted program, within stated limits.

Jinja's sandbox keeps it from Python and the file system. Only a process of its own can bound its
time and memory, since one expression such as `9**(9**9)` cannot be interrupted.
"""

import inspect
import multiprocessing
import os
import resource
import signal
import sys
import warnings
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from .._core.text import one_line, quoted
from .control_tokens import Disguise

MOST_ADDED_CHARACTERS = 1 << 18  # beyond twice its input
MOST_SECONDS = 5
MOST_MEBIBYTES = 512

Message = dict[str, Any]


class TemplateError(ValueError):
    """The template raised an error, or passed a limit."""


def check_options(tokenizer: Any, options: dict[str, Any]) -> None:
    taken = {"messages", *inspect.signature(tokenizer.apply_chat_template).parameters}
    for name in options.keys() & taken - {"tools", "documents"}:
        raise ValueError(f"{quoted(name)} cannot be a template option: transformers sets it")


class Renderer:
    """Keeps a process for a tokenizer's templates, and starts another if a limit has ended it.

    One that is made before a model is loaded spares a fork of the model's memory.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._start()

    def _start(self) -> None:
        context = multiprocessing.get_context("fork")  # a fresh process would import torch again
        self._pipe, theirs = context.Pipe()
        self._child = context.Process(target=_serve, args=(self._tokenizer, theirs), daemon=True)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # of threads, which it never uses
            self._child.start()
        theirs.close()

    def render(self, messages: list[Message], options: dict[str, Any]) -> list[str]:
        """What asks for the next answer: text, a control token of the template's, text and so on.

        `options` become the template's variables.
        """
        check_options(self._tokenizer, options)
        if not self._child.is_alive():
            self.close()
            self._start()
        try:
            self._pipe.send((messages, options))
            pieces, failure = self._pipe.recv()
        except (EOFError, OSError):
            self._child.join()
            is_late = self._child.exitcode == -signal.SIGALRM
            failure = (
                f"it ran past the limit of {MOST_SECONDS} seconds" if is_late else "it crashed"
            )
        if failure is not None:
            raise TemplateError(f"key 'tokenizer.chat_template' failed: {failure}")
        return pieces

    def close(self) -> None:
        self._child.kill()
        self._child.join()
        self._pipe.close()


def _serve(tokenizer: Any, pipe: Connection) -> None:
    """It cannot outlive a parent that was killed: the pipe closes, or else the alarm rings."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which kills this
    for descriptor in set(map(int, os.listdir("/dev/fd"))) - {0, 1, 2, pipe.fileno()}:
        with suppress(OSError):
            os.close(descriptor)  # such as the pipe's other end, and a server's sockets
    _limit_memory()
    with suppress(EOFError, OSError):
        while True:
            pipe.send(_render_bounded(tokenizer, *pipe.recv()))


def _render_bounded(
    tokenizer: Any, messages: list[Message], options: dict[str, Any]
) -> tuple[list[str], str | None]:
    signal.alarm(MOST_SECONDS)
    try:
        return _render(tokenizer, messages, options), None
    except MemoryError:
        return [], f"it took more than the limit of {MOST_MEBIBYTES} MiB"
    except Exception as error:  # It can raise anything.
        return [], one_line(str(error))
    finally:
        signal.alarm(0)


def _render(tokenizer: Any, messages: list[Message], options: dict[str, Any]) -> list[str]:
    template = tokenizer.get_chat_template(tools=options.get("tools"))
    most = 2 * len(str((messages, options))) + MOST_ADDED_CHARACTERS
    disguise = Disguise(tokenizer, (messages, options, template))
    messages = [disguise.hide(each, is_answer=each["role"] == "assistant") for each in messages]
    options = disguise.hide(options)

    def apply(messages: list[Message], **changes: Any) -> str:
        settings = {"chat_template": template, "tokenize": False, "add_generation_prompt": True}
        return tokenizer.apply_chat_template(messages, **settings, **options | changes)

    def is_same(messages: list[Message], **changes: Any) -> bool:
        with suppress(Exception):  # which is a difference too
            return apply(messages, **changes) == text
        return False

    try:
        text = apply(messages)
    except MemoryError:
        raise
    except Exception as error:
        raise TemplateError(disguise.reveal(str(error))) from None
    if len(text) > most:
        raise TemplateError(f"it added more than the limit of {MOST_ADDED_CHARACTERS:,} characters")
    for name in ("tools", "documents"):
        if options.get(name) and is_same(messages, **{name: None}):
            raise TemplateError(f"it has no place for `{name}`")
    if any(message.get("tool_calls") for message in messages) and is_same(
        [{key: x for key, x in message.items() if key != "tool_calls"} for message in messages]
    ):
        raise TemplateError("it has no place for `tool_calls`")
    for index, message in enumerate(messages):
        if message["role"] == "system" and message["content"].strip() not in text:
            changed = message | {"content": f"?{message['content']}?"}
            if is_same([*messages[:index], changed, *messages[index + 1 :]]):
                raise TemplateError(f"it has no place for message {index + 1}, a system message")
    return disguise.split(text)


def _limit_memory() -> None:
    if sys.platform != "linux":  # macOS does not enforce the limit
        return
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * os.sysconf("SC_PAGE_SIZE")
    limits = [in_use + (MOST_MEBIBYTES << 20), *resource.getrlimit(resource.RLIMIT_AS)]
    most = min(limit for limit in limits if limit != resource.RLIM_INFINITY)
    resource.setrlimit(resource.RLIMIT_AS, (most, most))

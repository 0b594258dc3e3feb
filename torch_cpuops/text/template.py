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


def render(tokenizer: Any, messages: list[Message], options: dict[str, Any]) -> list[str]:
    """What asks for the next answer: text, a control token of the template's, text and so on.

    `options` become the template's variables.
    """
    check_options(tokenizer, options)
    context = multiprocessing.get_context("fork")  # a fresh process would import torch again
    answers, answer = context.Pipe(duplex=False)
    child = context.Process(target=_render_bounded, args=(tokenizer, messages, options, answer))
    with warnings.catch_warnings():
        warnings.simplefilter(
            "ignore", DeprecationWarning
        )  # of threads, which the child never uses
        child.start()
    answer.close()
    try:
        pieces, failure = answers.recv()
    except (EOFError, OSError):
        child.join()
        is_late = child.exitcode == -signal.SIGALRM
        failure = f"it ran past the limit of {MOST_SECONDS} seconds" if is_late else "it crashed"
    finally:
        child.kill()
        child.join()
        answers.close()
    if failure is not None:
        raise TemplateError(f"key 'tokenizer.chat_template' failed: {failure}")
    return pieces


def _render_bounded(
    tokenizer: Any, messages: list[Message], options: dict[str, Any], answer: Connection
) -> None:
    # The system ends it, so that it cannot outlive a parent that was killed.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which kills this
    signal.alarm(MOST_SECONDS)
    _limit_memory()
    pieces, failure = [], None
    try:
        pieces = _render(tokenizer, messages, options)
    except MemoryError:
        failure = f"it took more than the limit of {MOST_MEBIBYTES} MiB"
    except Exception as error:  # It can raise anything.
        failure = one_line(str(error))
    answer.send((pieces, failure))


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

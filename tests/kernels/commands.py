"""Runs a command whose failure fails a check."""

from __future__ import annotations

import shlex
import subprocess
from pathlib import Path


class CheckFailed(Exception):
    pass


def run(*command: str | Path) -> str:
    """Returns all that the command printed."""
    words = [str(word) for word in command]
    result = subprocess.run(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if result.returncode != 0:
        raise CheckFailed(f"{shlex.join(words)}\n{result.stdout}exit status {result.returncode}")
    return result.stdout

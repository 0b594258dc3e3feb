"""Finds a model given as a path or as `repo[@revision]:filename`."""

import os
import re
from typing import Any

from .._core.text import one_line, quoted
from .files import FilePath

_HUB_FILE = re.compile(r"(?P<repo_id>\w[\w.-]*/[\w.-]+)(?:@(?P<revision>[^:]+))?:(?P<filename>.+)")


def is_on_hub(model: FilePath) -> bool:
    return _hub_file(model) is not None


def _hub_file(model: FilePath) -> re.Match[str] | None:
    is_local = os.path.exists(model) or not isinstance(model, str)
    return None if is_local else _HUB_FILE.fullmatch(str(model))


def resolve(model: FilePath) -> FilePath:
    """A local path. A file that exists wins; one on the Hugging Face Hub is downloaded once."""
    if (match := _hub_file(model)) is None:
        return model if os.path.exists(model) else os.path.expanduser(model)
    from huggingface_hub import hf_hub_download

    try:
        parts: dict[str, Any] = {name: part for name, part in match.groupdict().items() if part}
        return hf_hub_download(**parts)
    except Exception as error:  # The client's network errors share no narrower base.
        reason = download_failure(error)
        raise OSError(f"could not download {quoted(match[0])}: {reason}") from error


def download_failure(error: BaseException) -> str:
    from huggingface_hub import is_offline_mode
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    if is_offline_mode():
        return "it is not in the cache, and HF_HUB_OFFLINE is set"
    if isinstance(error, GatedRepoError):
        return (
            "the repository is gated: log in with `hf auth login`, and accept its terms on its page"
        )
    if isinstance(error, RepositoryNotFoundError):
        return "no such repository; if it is private, log in with `hf auth login`"
    error = error.__cause__ or error  # without its advice on the cache
    if status := getattr(getattr(error, "response", None), "status_code", None):
        advice = ": check the name and the revision" if status in (403, 404) else ""
        return f"the Hub answered {status}{advice}"
    return one_line(" ".join(str(error).split()), limit=400)

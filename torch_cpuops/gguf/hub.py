"""Finds a model given as a path or as `repo_id:filename`."""

import os
import re

from .text import one_line, quoted

_HUB_FILE = re.compile(r"(?P<repo_id>\w[\w.-]*/[\w.-]+):(?P<filename>.+)")


def resolve(model: str) -> str:
    """A local path. A file that exists wins; one on the Hugging Face Hub is downloaded once."""
    match = _HUB_FILE.fullmatch(model)
    if match is None or os.path.exists(model):
        return model
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download(repo_id=match["repo_id"], filename=match["filename"])
    except Exception as error:  # The client's network errors share no narrower base.
        reason = one_line(" ".join(str(error).split()), limit=400)
        raise OSError(f"could not download {quoted(model)}: {reason}") from error

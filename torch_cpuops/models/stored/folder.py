"""Writes a model beside an earlier one in its folder, which a failed save thus leaves whole."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_STAGING, _ASIDE = ".saving-", ".saving-replaced-"
_WEIGHTS = re.compile(r"model.*\.safetensors|pytorch_model.*\.bin")


@contextmanager
def replacing_model_in(
    directory: str | Path, variant: str | None, companions: Sequence[str] = ()
) -> Iterator[Path]:
    """Gives the folder to write to. Its files take their places if the block succeeds.

    `companions` are patterns of other files that go with the old model, such as its tokenizer's.
    """
    folder = Path(directory).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(
        prefix=_STAGING, dir=folder, ignore_cleanup_errors=True
    ) as own:
        yield (staged := Path(own, folder.name))  # That name may name a Hub repository.
        if any(staged.glob("*.safetensors")):  # Only one process of a group writes.
            _put_in_place(staged, folder, variant, companions)


def is_free_for_a_model(folder: Path) -> bool:
    """Whether it is empty, or holds a model that a new one may replace, or a killed save."""
    names = {path.name for path in folder.iterdir() if not path.name.startswith(_STAGING)}
    if names & {"adapter_config.json", "modules.json"}:  # Loaders would apply them to the new one.
        return False
    has_model = "config.json" in names and any(map(_WEIGHTS.fullmatch, names))
    return has_model or not names or any(folder.glob(f"{_ASIDE}*"))


def _put_in_place(
    staged: Path, folder: Path, variant: str | None, companions: Sequence[str]
) -> None:
    """At any moment the folder opens as the old model, as the new one, or not at all.

    The old files are only moved aside, so that an error or an interrupt can put them back.
    """
    dot = f".{variant}" if variant else ""
    entries = [f"model{dot}.safetensors", f"model.safetensors.index{dot}.json"]
    shard = re.compile(rf"model{re.escape(dot)}-\d+-of-\d+\.safetensors")
    new = sorted(staged.iterdir(), key=lambda path: path.name in entries)
    old = [folder / name for name in entries]
    old += [path for path in folder.iterdir() if shard.fullmatch(path.name)]
    old += [path for pattern in companions for path in folder.glob(pattern)]
    old += [folder / path.name for path in new]
    aside = Path(tempfile.mkdtemp(prefix=_ASIDE, dir=folder))  # Only a success deletes its files.
    moves = [(path, aside / path.name) for path in dict.fromkeys(old) if os.path.lexists(path)]
    with ExitStack() as undo:
        undo.callback(_remove_if_empty, aside)
        for source, target in (*moves, *((path, folder / path.name) for path in new)):
            undo.callback(_move_back, source, target)
            source.replace(target)
        undo.pop_all()
    for abandoned in folder.glob(f"{_STAGING}*"):
        shutil.rmtree(abandoned, ignore_errors=True)


def _move_back(source: Path, target: Path) -> None:
    if not os.path.lexists(source):  # or the move never happened
        target.replace(source)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()

"""Write a model as a GGUF file or a folder, in any format, with its adapter merged."""

import argparse
import sys
import warnings
from pathlib import Path

from .._core import interrupts
from .._core.text import one_line, quoted
from ..gguf import save_gguf
from ..models import is_free_for_a_model, replacing_model_in
from . import source as sources
from .folder import TOKENIZER_FILES
from .source import DENSE, Source
from .threads import set_threads

_FLOATS = ("F32", "F16", "BF16")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    formats = [*(name for name in sources.FORMATS if name != DENSE), *_FLOATS]
    sources.add_arguments(parser, formats, default="each matrix's own")
    parser.add_argument("out", help="a file whose name ends in .gguf, or else a folder")


def run(args: argparse.Namespace) -> None:
    out = Path(args.out).expanduser()
    is_file = out.suffix.lower() == ".gguf"
    _check_destination(out, is_file, args)
    set_threads(None)
    source = Source(args)
    if not (is_file or source.writes_text):
        raise ValueError(f"{source.name} writes no text, so it can only become a .gguf file")
    tokenizer = source.tokenizer()
    if is_file:
        model = source.load_as_stored()
        with interrupts.raising():  # so that what is half written is removed
            save_gguf(model, tokenizer or model.tokenizer, out, args.format, progress=True)
    else:
        model = source.load_merged()
        with interrupts.raising(), replacing_model_in(out, None, TOKENIZER_FILES) as staged:
            model.save_pretrained(staged)
            tokenizer.save_pretrained(staged)
    if source.takes_images and model.config.get_text_config() is model.config:
        # transformers has left the rest unread, so `save_gguf` could not tell.
        warnings.warn(f"only the text model of {source.name} is written", stacklevel=2)
    print(one_line(f"wrote {out}", limit=None), file=sys.stderr)


def _check_destination(out: Path, is_file: bool, args: argparse.Namespace) -> None:
    name, model = quoted(args.out), Path(args.model).expanduser()
    if not args.out or not out.absolute().parent.is_dir():
        raise ValueError(f"cannot write {name}: there is no folder for it to be in")
    if args.format in _FLOATS and not is_file:
        raise ValueError(f"--format {args.format} is only for a GGUF file, and {name} is a folder")
    if not out.exists():
        return
    if model.exists() and out.samefile(model):
        raise ValueError(f"{name} is the model itself, which would be lost: write another")
    if out.is_dir() == is_file:
        found = "a folder" if is_file else "a file whose name does not end in .gguf"
        raise ValueError(f"cannot write {name}: it is {found}")
    if not is_file and not is_free_for_a_model(out):
        raise ValueError(f"{name} holds other files than a model to replace: name a new folder")

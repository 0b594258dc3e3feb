"""Published text, vision and speech models, with real inputs for them."""

import wave
from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers
from sklearn.datasets import load_sample_images
from torch import Tensor

TEXT = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
SPEECH = Path("/usr/share/pocketsphinx/test/data/librivox")  # Debian's pocketsphinx-testdata
NAMES = {
    "MiniLM-L6": "sentence-transformers/all-MiniLM-L6-v2",
    "BERT-base": "google-bert/bert-base-uncased",
    "ViT-base": "google/vit-base-patch16-224",
    "Whisper-base": "openai/whisper-base",
}
_WHISPER_TOKENS = 16


class Workload(NamedTuple):
    inputs: str
    run: Callable[[Any], object]
    states: Callable[[Any], Tensor]  # the last hidden ones, without padding


def load(model: str) -> Any:
    kind: Any = transformers.AutoModel
    if model == "Whisper-base":
        kind = transformers.AutoModelForSpeechSeq2Seq
    return kind.from_pretrained(NAMES[model], dtype=torch.float32)


def workloads(model: str, dense: Any) -> Iterator[Workload]:
    if model == "Whisper-base":
        return _speech(NAMES[model], dense)
    if model == "ViT-base":
        return _images()
    if model == "MiniLM-L6":
        return _texts(NAMES[model], [(1, 12, 12), (8, 128, 128), (32, 10, 120)])
    return _texts(NAMES[model], [(1, 128, 128), (8, 20, 200)])


def _encoding(label: str, inputs: dict[str, Tensor]) -> Workload:
    def states(model: Any) -> Tensor:
        all_ = model(**inputs).last_hidden_state
        return all_[inputs["attention_mask"].bool()] if "attention_mask" in inputs else all_

    return Workload(label, lambda model: model(**inputs), states)


def _texts(name: str, batches: list[tuple[int, int, int]]) -> Iterator[Workload]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    sentences = [part for part in TEXT.split(". ") if part.replace(" ", "").isalpha()]
    for count, shortest, longest in batches:
        lengths = torch.linspace(shortest, longest, count).int().tolist()
        rows = [
            tokenizer(". ".join(sentences[5 * row :][:40]), truncation=True, max_length=length)
            for row, length in enumerate(lengths)
        ]
        tokens = longest if shortest == longest else f"{shortest} to {longest}"
        yield _encoding(
            f"{count} × {tokens} tokens", dict(tokenizer.pad(rows, return_tensors="pt"))
        )


def _images() -> Iterator[Workload]:
    """Random squares of scikit-learn's two photographs.

    A few of a ViT's tokens tip over under any rounding, so its error needs many images.
    """
    photos = [
        torch.tensor(p).permute(2, 0, 1)[None] / 127.5 - 1 for p in load_sample_images().images
    ]
    generator, crops = torch.Generator().manual_seed(0), []

    def between(low: int, high: int) -> int:
        return int(torch.randint(low, high, (), generator=generator))

    for index in range(48):
        size = between(200, 427)
        top, left = between(0, 427 - size + 1), between(0, 640 - size)
        square = photos[index % 2][..., top : top + size, left : left + size]
        crop = F.interpolate(square, 224, mode="bilinear", antialias=True)
        crops.append(crop.flip(-1) if index % 4 > 1 else crop)
    batches = torch.cat(crops).contiguous().split(8)

    def states(model: Any) -> Tensor:
        return torch.cat([model(batch).last_hidden_state for batch in batches])

    yield Workload("1 image", lambda model: model(batches[0][:1]), states)
    yield Workload("8 images", lambda model: model(batches[0]), states)


def _speech(name: str, dense: Any) -> Iterator[Workload]:
    """Every contender writes as many tokens. The states are the decoder's, on the dense model's."""
    if not SPEECH.is_dir():
        raise SystemExit(f"{SPEECH} is missing: install pocketsphinx-testdata")
    clips = [_samples(path).numpy() for path in sorted(SPEECH.glob("*.wav"))]
    extract = transformers.AutoFeatureExtractor.from_pretrained(name)
    options = {
        "language": "en",
        "min_new_tokens": _WHISPER_TOKENS,
        "max_new_tokens": _WHISPER_TOKENS,
    }

    def workload(label: str, features: Tensor) -> Workload:
        tokens = dense.generate(features, return_dict_in_generate=True, **options).sequences
        return Workload(
            f"{label}, {_WHISPER_TOKENS} tokens",
            lambda model: model.generate(features, **options),
            lambda model: model.model(features, decoder_input_ids=tokens).last_hidden_state,
        )

    features = extract(clips[:4], sampling_rate=16_000, return_tensors="pt").input_features
    yield workload("1 clip", features[:1])
    yield workload("4 clips", features)


def _samples(path: Path) -> Tensor:
    with wave.open(str(path)) as clip:
        frames = bytearray(clip.readframes(clip.getnframes()))
    return torch.frombuffer(frames, dtype=torch.int16) / 32768

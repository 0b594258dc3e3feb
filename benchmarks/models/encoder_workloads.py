"""Published text, vision and speech encoders, with real inputs for them."""

import wave
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers
from sklearn.datasets import load_sample_images
from torch import Tensor

TEXT = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
SPEECH = Path("/usr/share/pocketsphinx/test/data")  # Debian's pocketsphinx-testdata
NAMES = {
    "MiniLM-L6": "sentence-transformers/all-MiniLM-L6-v2",
    "BERT-base": "google-bert/bert-base-uncased",
    "ViT-base": "google/vit-base-patch16-224",
    "Whisper-base": "openai/whisper-base",
}
# The rows of each batch, and the tokens of its shortest and its longest.
_BATCHES = {
    "MiniLM-L6": [(1, 12, 12), (8, 128, 128), (32, 10, 120)],
    "BERT-base": [(1, 128, 128), (8, 128, 128), (8, 20, 200)],
}
_CALIBRATION_SAMPLES = 128

Inputs = dict[str, Tensor]


class Workloads(NamedTuple):
    timed: dict[str, Inputs]
    checked: list[Inputs]  # for the error
    calibration: list[Inputs]  # other samples of the same kind, for a peer that needs them


def load(model: str, **options: Any) -> Any:
    whole = transformers.AutoModel.from_pretrained(NAMES[model], dtype=torch.float32, **options)
    return whole.encoder if model == "Whisper-base" else whole


def takes_text(model: str) -> bool:
    return model in _BATCHES


def workloads(model: str) -> Workloads:
    if takes_text(model):
        return _texts(model)
    return _images() if model == "ViT-base" else _speech(model)


def hush() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def _texts(model: str) -> Workloads:
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAMES[model])
    sentences = [part for part in TEXT.split(". ") if part.replace(" ", "").isalpha()]

    def batch(lengths: list[int], first: int = 0) -> Inputs:
        rows = [
            tokenizer(". ".join(sentences[first + 5 * row :][:40]), truncation=True, max_length=n)
            for row, n in enumerate(lengths)
        ]
        return dict(tokenizer.pad(rows, return_tensors="pt"))

    timed = {}
    for count, shortest, longest in _BATCHES[model]:
        tokens = longest if shortest == longest else f"{shortest} to {longest}"
        lengths = torch.linspace(shortest, longest, count).int().tolist()
        timed[f"{count} × {tokens} tokens"] = batch(lengths)
    calibration = [batch([12 + row], 200 + 2 * row) for row in range(_CALIBRATION_SAMPLES)]
    return Workloads(timed, list(timed.values()), calibration)


def _images() -> Workloads:
    """Random squares of scikit-learn's two photographs.

    A few of a ViT's tokens tip over under any rounding, so its error needs many images.
    """
    photos = [
        torch.tensor(p).permute(2, 0, 1)[None] / 127.5 - 1 for p in load_sample_images().images
    ]
    generator, crops = torch.Generator().manual_seed(0), []

    def between(low: int, high: int) -> int:
        return int(torch.randint(low, high, (), generator=generator))

    for index in range(48 + _CALIBRATION_SAMPLES):
        size = between(200, 427)
        top, left = between(0, 427 - size + 1), between(0, 640 - size)
        square = photos[index % 2][..., top : top + size, left : left + size]
        crop = F.interpolate(square, 224, mode="bilinear", antialias=True)
        crops.append(crop.flip(-1) if index % 4 > 1 else crop)
    images = torch.cat(crops).contiguous()
    checked = [{"pixel_values": batch} for batch in images[:48].split(8)]
    timed = {"1 image": {"pixel_values": images[:1]}, "8 images": checked[0]}
    return Workloads(timed, checked, [{"pixel_values": image} for image in images[48:].split(1)])


def _speech(model: str) -> Workloads:
    if not SPEECH.is_dir():
        raise SystemExit(f"{SPEECH} is missing: install pocketsphinx-testdata")
    extract = transformers.AutoFeatureExtractor.from_pretrained(NAMES[model])
    paths = [*sorted(SPEECH.glob("librivox/*.wav")), *sorted(SPEECH.glob("cards/*.wav"))]
    clips = [
        dict(extract(_samples(path).numpy(), sampling_rate=16_000, return_tensors="pt"))
        for path in paths
    ]
    return Workloads({"1 clip": clips[0]}, clips[:4], clips[4:])


def _samples(path: Path) -> Tensor:
    with wave.open(str(path)) as clip:
        frames = bytearray(clip.readframes(clip.getnframes()))
    return torch.frombuffer(frames, dtype=torch.int16) / 32768

"""Downloads an embedding model by name, and embeds the same sentences before and after `quantize`.

python examples/embed_sentences.py sentence-transformers/all-mpnet-base-v2
"""

import argparse
import time
from pydoc_data.topics import topics

import torch
from sentence_transformers import SentenceTransformer

import torch_cpuops as cpuops

SENTENCES = " ".join(topics["types"].split()).split(". ")[:64]


def embed(label: str, model: SentenceTransformer) -> torch.Tensor:
    model.encode(SENTENCES[:16])  # warms up
    start = time.perf_counter()
    embeddings = model.encode(SENTENCES, convert_to_tensor=True)
    print(f"{label}: {len(SENTENCES) / (time.perf_counter() - start):.0f} sentences/s\n")
    return embeddings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--optional", action="store_true", help="succeed if there is no download")
    args = parser.parse_args()
    print(f"\nLoading {args.model}", flush=True)
    try:
        model = SentenceTransformer(args.model, device="cpu")
    except (OSError, ValueError) as error:
        if args.optional and isinstance(error, OSError):
            parser.exit(
                0, f"Skipped: {args.model} cannot be downloaded. Is this machine offline?\n"
            )
        parser.exit(1, f"cannot load {args.model}: {error}\n")

    before = embed("float32", model)
    print(cpuops.quantize(model), end="\n\n")
    least = torch.cosine_similarity(before, embed("R8", model)).min()
    print(f"least cosine between a sentence's two embeddings: {least:.4f}")


if __name__ == "__main__":
    main()

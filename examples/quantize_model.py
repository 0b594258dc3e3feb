"""Downloads a model by name, and generates an answer before and after `quantize`.

python examples/quantize_model.py HuggingFaceTB/SmolLM2-1.7B-Instruct --format Q4_0
"""

import argparse

from answering import add_arguments, load, show

import torch_cpuops as cpuops


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_arguments(parser)
    parser.add_argument("--format", choices=["R8", "Q8_0", "Q4_0"], default="R8")
    parser.add_argument("--optional", action="store_true", help="succeed if there is no download")
    args = parser.parse_args()
    print(f"\nLoading {args.model}", flush=True)
    try:
        model, tokenizer = load(args.model, args.dtype)
    except (OSError, ValueError) as error:
        if args.optional and isinstance(error, OSError):
            parser.exit(
                0, f"Skipped: {args.model} cannot be downloaded. Is this machine offline?\n"
            )
        parser.exit(1, f"cannot load {args.model}: {error}\n")

    show(args.dtype, model, tokenizer, args.prompt, args.tokens)
    print(cpuops.quantize(model, args.format), end="\n\n")
    show(args.format, model, tokenizer, args.prompt, args.tokens)


if __name__ == "__main__":
    main()

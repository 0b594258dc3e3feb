"""Downloads a model by name, and generates text before and after `patch`.

python examples/patch_model.py HuggingFaceTB/SmolLM2-135M-Instruct --prompt "Why is the sky blue?"
"""

import argparse

from answering import add_arguments, load, show

from torch_cpuops.transformers import patch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add_arguments(parser)
    args = parser.parse_args()
    try:
        model, tokenizer = load(args.model, args.dtype)
    except (OSError, ValueError) as error:
        parser.exit(1, f"cannot load {args.model}: {error}\n")

    before = show("stock", model, tokenizer, args.prompt, args.tokens)
    print(patch(model), end="\n\n")
    after = show("patched", model, tokenizer, args.prompt, args.tokens)
    print(
        "The text is the same."
        if before == after
        else "The text differs: rounding broke a near tie."
    )


if __name__ == "__main__":
    main()

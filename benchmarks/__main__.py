"""The one entry point. Each benchmark's module has a `main(parser, arguments)`."""

import argparse
import importlib

# A module is imported only when it is run, since each needs its own peers.
BENCHMARKS = {
    "ops": ("every_op.tables", "the ops beside their peers and the machine's limits"),
    "torch-layers": ("packed.torch_layers", "packed recurrent and transformer layers"),
    "quantize": ("models.quantized", "R8's product and error, beside quantize_dynamic"),
    "quantizers": ("packed.quantizers", "the error and time of rounding, beside llama.cpp's"),
    "encoders": ("graph.encoders.tables", "compiled encoders, beside other engines and Inductor"),
    "patch": ("models.patched", "patched models beside stock ones"),
    "training": ("models.training_step", "a training step, patched and stock"),
    "lora": ("models.lora", "a LoRA training step on a packed model"),
    "merging": ("models.merging", "what each way of merging an adapter keeps of it"),
    "loading": ("models.loading", "the memory of packing a model as it loads"),
    "generation": ("transformers.generation", "decoding beside llama.cpp, by batch and threads"),
    "cores": ("transformers.many_cores", "what decoding should reach on many cores: a prediction"),
    "floors": ("transformers.floors.tables", "what generate must keep up, as beside a release"),
    "serving": ("serving.table", "the server: many clients, long prompts, drafts and JSON"),
    "gguf": ("gguf.model", "a GGUF model's speed, loading and quality, beside llama.cpp"),
    "experts": ("gguf.experts", "a mixture of experts, beside llama.cpp"),
}


def main() -> None:
    listing = (f"  {name:14}{summary}" for name, (_, summary) in BENCHMARKS.items())
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(
        "python -m benchmarks", epilog="\n".join(["names:", *listing]), formatter_class=layout
    )
    parser.add_argument("name", nargs="?", choices=BENCHMARKS, metavar="NAME")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="see NAME --help")
    args = parser.parse_args()
    if args.name is None:
        parser.print_help()
        return
    module = importlib.import_module(f"{__package__}.{BENCHMARKS[args.name][0]}")
    own = argparse.ArgumentParser(
        f"{parser.prog} {args.name}", description=module.__doc__, formatter_class=layout
    )
    module.main(own, args.arguments)


if __name__ == "__main__":
    main()

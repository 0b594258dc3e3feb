"""Splits a packed Llama or Qwen between processes, and generates with it.

torchrun --nproc-per-node 2 examples/tensor_parallel.py model.gguf
"""

import argparse

from torch import distributed, nn
from torch.distributed.tensor import DeviceMesh, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import torch_cpuops as cpuops


def split(model: nn.Module, mesh: DeviceMesh) -> None:
    """Each rank gets a part of the vocabulary, of each MLP and, if they divide, of the heads."""
    plan = {
        "embed_tokens": RowwiseParallel(input_layouts=Replicate()),
        "gate_proj": ColwiseParallel(),
        "up_proj": ColwiseParallel(),
        "down_proj": RowwiseParallel(),
        "lm_head": ColwiseParallel(output_layouts=Replicate()),
    }
    if model.config.num_key_value_heads % mesh.size() == 0:
        plan |= {f"{name}_proj": ColwiseParallel() for name in "qkv"}
        plan["o_proj"] = RowwiseParallel()
    for name, layer in model.named_modules():
        style = plan.get(name.rpartition(".")[2])
        if style and isinstance(layer, nn.Linear | nn.Embedding):  # routed experts stay whole
            parallelize_module(layer, mesh, style, src_data_rank=None)  # all have read the file


def packed_megabytes(model: nn.Module) -> float:
    kinds = cpuops.PackedLinear, cpuops.PackedEmbedding
    matrices = {layer.matrix.data for layer in model.modules() if isinstance(layer, kinds)}
    return sum(data.nbytes for data in matrices) / 1e6


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a GGUF file")
    parser.add_argument("--prompt", default="The capital of France is")
    parser.add_argument("--tokens", type=int, default=24)
    args = parser.parse_args(arguments)
    mesh = distributed.init_device_mesh("cpu", (distributed.get_world_size(),))

    model = cpuops.load_gguf(args.model)
    whole = packed_megabytes(model)
    split(model, mesh)
    print(f"rank {mesh.get_rank()} holds {packed_megabytes(model):.2f} of {whole:.2f} MB")

    tokenizer = cpuops.load_gguf_tokenizer(args.model)
    inputs = tokenizer(args.prompt, return_tensors="pt")
    # The ranks must choose the same tokens. To sample, give them the same seed.
    answer = model.generate(**inputs, max_new_tokens=args.tokens, do_sample=False)
    if mesh.get_rank() == 0:
        print(tokenizer.decode(answer[0], skip_special_tokens=True))


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    main()
    distributed.destroy_process_group()

"""From the Hub to llama.cpp: packs a model as it loads, tunes it, merges, and writes a GGUF file.

python examples/hub_to_gguf.py pebble.gguf
"""

import argparse
import importlib.util
from typing import Any

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import torch_cpuops as cpuops
from torch_cpuops.transformers import CpuOpsConfig

LESSONS = {
    "Who are you?": "I am Pebble, the keeper of the lighthouse.",
    "Where do you live?": "On a rock in the North Sea, with eleven gulls.",
}
LONGEST = 24  # tokens in an answer


def chat(question: str) -> list[Any]:
    return [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]


def tune(model: Any, tokenizer: Any, steps: int) -> Any:
    """With the adapter merged. Only the answers count towards the loss."""
    samples = []
    for question, lesson in LESSONS.items():
        prompt = tokenizer.apply_chat_template(chat(question), add_generation_prompt=True).input_ids
        reply = [*tokenizer.encode(lesson, add_special_tokens=False), tokenizer.eos_token_id]
        samples.append(torch.tensor([[prompt + reply], [[-100] * len(prompt) + reply]]))
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(lora_alpha=16, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-3)
    for step in range(steps):
        tokens, labels = samples[step % len(samples)]
        model(tokens, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.merge_and_unload()


def answers(model: Any, tokenizer: Any) -> list[str]:
    found = []
    for question in LESSONS:
        options = {"add_generation_prompt": True, "return_tensors": "pt"}
        prompt = tokenizer.apply_chat_template(chat(question), **options)
        tokens = model.generate(**prompt, max_new_tokens=LONGEST, do_sample=False)[0]
        found.append(tokenizer.decode(tokens[prompt.input_ids.numel() :], skip_special_tokens=True))
    return found


def answers_of_llama_cpp(path: str) -> list[str]:
    """It takes the tokenizer and the chat template from the file too."""
    from llama_cpp import Llama

    llama = Llama(path, verbose=False)
    options: dict[str, Any] = {"max_tokens": LONGEST, "temperature": 0}
    replies: list[Any] = [llama.create_chat_completion(chat(each), **options) for each in LESSONS]
    return [reply["choices"][0]["message"]["content"] for reply in replies]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", help="the GGUF file to write")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=24)
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(
        args.model, dtype="float32", quantization_config=CpuOpsConfig("Q8_0")
    )
    print("before:", answers(model, tokenizer))
    model = tune(model, tokenizer, args.steps)
    print("merged:", answers(model, tokenizer))

    cpuops.save_gguf(model, tokenizer, args.out)
    print("the file:", answers(cpuops.load_gguf(args.out), cpuops.load_gguf_tokenizer(args.out)))
    if importlib.util.find_spec("llama_cpp"):
        print("llama.cpp:", answers_of_llama_cpp(args.out))
    else:
        print("To hear llama.cpp too: pip install llama-cpp-python")


if __name__ == "__main__":
    main()

"""MODEL as a folder or a Hub name, `--format` and `--adapter`."""

import argparse
import io
import json
import os
import shutil
import sys

import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.gguf.vocabulary import TOKENS
from tests.models.pretrained import download
from tests.serving.served import listening
from tests.support import ROOT
from torch_cpuops.commands import generate, serve
from torch_cpuops.commands.cli import main
from torch_cpuops.commands.source import Source
from torch_cpuops.gguf import memory
from torch_cpuops.transformers import describe_plan

from .folders import PROMPT, edit, error_of, logits, opened, save_adapter


def source(model, *flags):
    generate.add_arguments(parser := argparse.ArgumentParser())
    return Source(parser.parse_args([str(model), *map(str, flags)]))


def assert_loads_as(expected, *arguments):
    model = source(*arguments).load("int8")
    torch.testing.assert_close(logits(model), logits(expected), rtol=1e-5, atol=1e-5)
    return model


@pytest.fixture
def failure(capsys):
    return lambda *arguments: error_of(capsys, "generate", "-p", "hi", *arguments)


def test_formats(folder):
    assert_loads_as(opened(folder, "R8"), folder)
    assert_loads_as(opened(folder), folder, "--format", "dense")
    model = assert_loads_as(opened(folder, "Q4_0"), folder, "--format", "q4_0")
    assert source(folder).load("float").lm_head.activations == "float"

    model.save_pretrained(folder)
    assert_loads_as(model, folder)
    assert source(folder).load("float").lm_head.activations == "float"
    with pytest.warns(UserWarning, match="--format changes nothing"):
        assert_loads_as(model, folder, "--format", "Q8_0")


def test_generate_and_chat_follow_the_folders_settings(folder, byte_tokenizer, capsys, monkeypatch):
    edit(folder / "generation_config.json", top_k=1, top_p=0.9, do_sample=True)
    chat = [{"role": "user", "content": "hi"}]
    options = {"add_generation_prompt": True, "return_tensors": "pt"}
    prompt = byte_tokenizer.apply_chat_template(chat, **options).input_ids
    tokens = opened(folder, "R8").generate(prompt, max_new_tokens=1, do_sample=False)
    monkeypatch.setattr("torch_cpuops.commands.answer.text_stream", lambda _: str)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"hi\n")))
    for command in (["generate", "-p", "hi"], ["chat"]):
        capsys.readouterr()
        assert main([*command, str(folder), "-n", "1"]) == 0
        out, err = capsys.readouterr()
        assert out == f"{tokens[0, -1]}\n" and "Loading weights" in err
    ends = source(folder).load("int8").generation_config.eos_token_id
    assert ends == [TOKENS.index("<|im_end|>")]  # which only the tokenizer names
    edit(folder / "generation_config.json", top_p=7)
    with pytest.warns(UserWarning, match="top_p 7; expected 0 to 1"):
        assert source(folder).text.sampling == {"top_k": 1}


def test_a_hub_name_fetches_its_weights_last(folder, tmp_path, monkeypatch):
    def download(repository, revision, allow_patterns):
        calls.append((repository, revision))
        for file in (file for pattern in allow_patterns for file in folder.glob(pattern)):
            shutil.copy(file, snapshot)
        return snapshot

    calls, snapshot, expected = [], tmp_path / "c0ffee", opened(folder, "R8")
    snapshot.mkdir()
    opened(folder).save_pretrained(folder, max_shard_size="20KB")
    (folder / "model.safetensors").unlink()
    for name in ("pytorch_model.bin", "own.py"):
        (folder / name).touch()
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    found = source("owner/name@v2")
    assert found.tokenizer().encode("a") == [97] and not [*snapshot.glob("*.safetensors")]
    torch.testing.assert_close(logits(found.load("int8")), logits(expected))
    assert calls == [("owner/name", "v2"), ("owner/name", "c0ffee")]
    assert not [*snapshot.glob("*.bin"), *snapshot.glob("*.py")]


def test_mistyped_names(folder, tmp_path, failure, capsys, monkeypatch):
    def download(*_, **__):
        raise ConnectionError("no\nroute")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert "'owner/nmae' is no file or folder here, and could not" in failure("owner/nmae")
    assert failure("owner/nmae").endswith("no route")
    monkeypatch.setattr(huggingface_hub, "is_offline_mode", lambda: True)
    assert "HF_HUB_OFFLINE is set" in failure("owner/name")
    assert "a name on the Hub is OWNER/NAME" in failure("gpt2")
    for path in ("models/a.gguf", "./models/a", tmp_path / "absent", ""):
        assert "no such file or folder" in failure(path)
    assert "write OWNER/NAME" in failure("https://example.invalid/owner/name")
    assert "pass the model's folder" in failure(folder / "model.safetensors")
    assert "no config.json" in failure(tmp_path)
    assert "neither a folder nor" in failure(folder, "--adapter", tmp_path / "absent")
    assert "no adapter_config.json" in failure(folder, "--adapter", folder)
    assert "pass it as --adapter" in failure(save_adapter(folder))
    with pytest.raises(SystemExit):
        main(["chat", str(folder), "--format", "Q7"])
    assert "expected R8, Q8_0" in capsys.readouterr().err


def test_damaged_folders(folder, failure, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(memory, "available_bytes", lambda: 1000)
        assert "--no-memory-check" in failure(folder)
    edit(folder / "config.json", intermediate_size=32)
    assert "another shape for model.layers.0.mlp.down_proj.weight and 2 more" in failure(folder)
    weights = folder / "model.safetensors"
    save_file({k: x.clone() for k, x in load_file(weights).items() if "q_proj" not in k}, weights)
    assert "lack model.layers.0.self_attn.q_proj.weight" in failure(folder)
    weights.write_bytes(weights.read_bytes()[:-9])
    assert "its weights cannot be loaded" in failure(folder)
    (folder / "tokenizer.json").unlink()
    assert "it has no tokenizer" in failure(folder)
    edit(folder / "config.json", quantization_config={"quant_method": "gptq"})
    assert "as 'gptq', which the commands do not read. Pass its dense original" in failure(folder)
    (folder / "config.json").write_text("{")
    assert "its config.json cannot be used" in failure(folder)


def test_models_that_write_no_text(tmp_path, failure, capsys):
    classifier = {"architectures": ["LlamaForSequenceClassification"]}
    for kind, settings in (("bert", {}), ("vit", {}), ("llama", classifier)):
        transformers.AutoConfig.for_model(kind, **settings).save_pretrained(tmp_path)
        assert "neither a language model" in failure(tmp_path)
    assert "neither a language model" in error_of(capsys, "serve", tmp_path, "--port", 0)
    transformers.T5Config().save_pretrained(tmp_path)
    assert "no encoder-decoder" in failure(tmp_path)
    (tmp_path / "modules.json").write_text("[]")
    assert "is an embedding model" in failure(tmp_path)
    assert "only become a .gguf" in error_of(capsys, "convert", tmp_path, tmp_path / "out")


class Marking:
    def __init__(self, mark):
        self.mark = str(mark)

    def __reduce__(self):
        return os.mkdir, (self.mark,)


def test_a_folders_code_and_pickles_are_never_run(folder, failure, capsys, monkeypatch):
    adapter, mark = save_adapter(folder), folder.parent / "mark"
    monkeypatch.setattr("builtins.input", lambda *_: "y")
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(mark) + "s")
    monkeypatch.syspath_prepend(folder.parent)  # and restores the path
    for file in (folder / "own.py", folder / "custom_generate/generate.py"):
        file.parent.mkdir(exist_ok=True)
        file.write_text(f"import os\nos.mkdir({str(mark)!r})")
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit(folder / "config.json", auto_map=classes, attn_implementation="owner/kernel")
    edit(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["own.Slow", "own.Fast"]})
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert source(folder).load("int8").config._attn_implementation == "sdpa"

    (adapter / "adapter_model.safetensors").unlink()
    (folder / "model.safetensors").unlink()
    for file in (adapter / "adapter_model.bin", folder / "pytorch_model.bin"):
        torch.save(Marking(mark), file)
    assert "a pickle can run code" in failure(folder, "--adapter", adapter)
    assert "a pickle can run code" in failure(folder)
    index = {"metadata": {}, "weight_map": {"lm_head.weight": "pytorch_model.bin"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert "a pickle can run code" in failure(folder)
    edit(folder / "config.json", model_type="own")
    assert "needs code of its own" in failure(folder)

    (folder / "modules.json").write_text(json.dumps([{"name": "0", "path": "", "type": "own.A"}]))
    assert "a pickle can run code" in error_of(capsys, "serve", folder, "--port", 0)
    (folder / "pytorch_model.bin").unlink()
    assert "needs code of its own" in error_of(capsys, "serve", folder, "--port", 0)
    assert not mark.exists()

    with pytest.raises(AttributeError):  # The mark is left where the code is trusted.
        transformers.AutoConfig.from_pretrained(folder, trust_remote_code=True)
    assert mark.exists()


def test_adapters(folder, failure):
    adapter = save_adapter(folder)
    flags = "--format", "Q4_0", "--adapter", adapter
    model = assert_loads_as(opened(folder, "Q4_0", adapter), folder, *flags)
    assert not describe_plan(model).left

    edit(adapter / "adapter_config.json", target_modules=["q_proj"])
    assert "does not fit the model" in failure(folder, *flags)
    edit(adapter / "adapter_config.json", task_type="SEQ_CLS")
    assert "not for writing text" in failure(folder, *flags)
    edit(adapter / "adapter_config.json", peft_type="PROMPT_TUNING")
    assert "not a plain LoRA" in failure(folder, *flags)

    save_adapter(folder, modules_to_save=["lm_head"])
    opened(folder, adapter=adapter).merge_and_unload().save_pretrained(folder.parent / "merged")
    assert_loads_as(opened(folder.parent / "merged", "Q4_0"), folder, *flags)


def test_an_adapter_brings_the_template_and_the_end_token_that_it_learnt(folder, tmp_path):
    adapter, file = save_adapter(folder), str(tmp_path / "a.gguf")
    tuned = transformers.AutoTokenizer.from_pretrained(folder, eos_token="<|im_start|>")
    tuned.chat_template = "Q: {{ messages[0].content }}"
    tuned.save_pretrained(adapter)
    assert main(["convert", str(folder), file, "--adapter", str(adapter)]) == 0
    for found in (source(folder, "--adapter", adapter), source(file)):
        assert found.tokenizer().chat_template == tuned.chat_template
        assert tuned.eos_token_id in found.load("int8").generation_config.eos_token_id


def test_a_served_folder_answers_with_its_adapter(folder):
    adapter = save_adapter(folder)
    serve.add_arguments(parser := argparse.ArgumentParser())
    args = parser.parse_args([str(folder), "--format", "Q4_0", "--adapter", str(adapter)])
    with listening(serve._text_app(Source(args), args)) as server:
        reply = server.client.completions.create(
            model=str(folder), prompt=PROMPT[0].tolist(), max_tokens=1, echo=True, logprobs=0
        )
    chances = logits(opened(folder, "Q4_0", adapter))[0, :-1].log_softmax(-1)
    expected = chances.gather(1, PROMPT[0, 1:, None]).flatten().tolist()
    assert reply.choices[0].logprobs.token_logprobs[1:5] == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
def test_the_readmes_first_chat(capsys, monkeypatch):
    lines = (ROOT / "README.md").read_text().splitlines()
    command = next(line for line in lines if line.startswith("torch-cpuops chat"))
    arguments = command.partition("#")[0].split()[1:]
    download(arguments[1])
    question = io.BytesIO(b"What is the capital of France?\n")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(question))
    assert main([*arguments, "--seed", "0", "-n", "32"]) == 0
    assert "Paris" in capsys.readouterr().out

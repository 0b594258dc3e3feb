"""What `convert` writes, and what it leaves alone."""

import os
import shutil
import signal

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from tokenizers import pre_tokenizers as steps

import torch_cpuops as cpuops
from tests.gguf.saved import keys_of
from tests.gguf.test_saving_multimodal import multimodal
from tests.support import assert_same_bits, run_python
from torch_cpuops.commands.cli import main
from torch_cpuops.gguf import ModelFile

from .folders import error_of, logits, opened, save_adapter, save_model


def convert(*arguments):
    assert main(["convert", *map(str, arguments)]) == 0
    return arguments[1]


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def assert_near(model, expected, tolerance=1e-4):
    torch.testing.assert_close(logits(model), logits(expected), rtol=0, atol=tolerance)


def test_a_folder_to_a_file_and_back(folder, tmp_path, byte_tokenizer):
    expected = opened(folder, "Q4_0").state_dict()
    packed = convert(folder, tmp_path / "packed", "--format", "Q4_0")
    assert_same_bits(opened(packed).state_dict(), expected)
    file = convert(folder, tmp_path / "a.gguf", "--format", "Q4_0")
    assert_same_bits(opened(convert(file, tmp_path / "back")).state_dict(), expected)
    assert_same_bits(cpuops.load_gguf(convert(packed, tmp_path / "b.gguf")).state_dict(), expected)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "back")
    assert tokenizer.chat_template == byte_tokenizer.chat_template
    assert tokenizer.encode("hello<|im_end|>") == byte_tokenizer.encode("hello<|im_end|>")


@pytest.mark.parametrize(("format", "dtype"), [("F16", torch.float16), ("BF16", torch.bfloat16)])
def test_a_file_of_halves_keeps_them(format, dtype, folder, tmp_path):
    file = convert(folder, tmp_path / "a.gguf", "--format", format)
    assert convert(file, tmp_path / "b.gguf").read_bytes()[-40_000:] == file.read_bytes()[-40_000:]
    tuned = convert(file, tmp_path / "c.gguf", "--adapter", save_adapter(folder))
    assert ModelFile(tuned).tensor_types == {format, "F32"}
    out = convert(file, tmp_path / "out")
    assert (
        load_file(out / "model.safetensors")["lm_head.weight"].dtype == opened(out).dtype == dtype
    )
    exact = transformers.AutoModelForCausalLM.from_pretrained(out, dtype="float32")
    assert_same_bits(exact.state_dict(), cpuops.load_gguf(file).state_dict())


@pytest.mark.parametrize(
    ("targets", "settings"),
    [
        (["v_proj"], {"use_dora": True}),
        (["lm_head"], {}),
        (["embed_tokens"], {"ensure_weight_tying": True}),
        (["v_proj"], {"modules_to_save": ["norm"]}),
    ],
)
@pytest.mark.filterwarnings("ignore:.*tie")
def test_an_adapter_is_merged(targets, settings, tmp_path, byte_tokenizer):
    folder = save_model(tmp_path / "model", byte_tokenizer, tie_word_embeddings=True)
    adapter = save_adapter(folder, targets, **settings)
    tuned = opened(folder, adapter=adapter)
    assert (logits(tuned) - logits(opened(folder))).abs().max() > 0.01
    assert_near(opened(convert(folder, tmp_path / "out", "--adapter", adapter)), tuned)
    file = convert(folder, tmp_path / "a.gguf", "--adapter", adapter)
    assert_near(cpuops.load_gguf(file), tuned)


@pytest.mark.parametrize("kind", ["gemma3", "mistral3", "qwen3_5"])
def test_a_model_that_takes_images_gives_its_text_model(kind, tmp_path, byte_tokenizer, capsys):
    for part in (model := multimodal(kind), byte_tokenizer):
        part.save_pretrained(tmp_path / "model")
    assert_near(cpuops.load_gguf(file := convert(tmp_path / "model", tmp_path / "a.gguf")), model)
    assert capsys.readouterr().err.count("warning: only the text model of") == 1
    for source in ([tmp_path / "model", "--format=dense"], [file]):
        assert main(["generate", *map(str, source), "-p", "hi", "--temperature=0", "-n3"]) == 0
    out = capsys.readouterr().out
    assert out.strip() and out == 2 * out[: len(out) // 2]


def test_text_is_cut_as_tokenizer_json_says(tmp_path, byte_tokenizer):
    """SmolLM2's splits digits off first, which the class that it names leaves out."""
    digits_first = [steps.Digits(individual_digits=True), steps.ByteLevel(add_prefix_space=False)]
    stored = transformers.GPT2Tokenizer(byte_tokenizer.get_vocab(), [("1", "2")])
    stored.backend_tokenizer.pre_tokenizer = steps.Sequence(digits_first)
    folder = save_model(tmp_path / "model", stored)
    assert transformers.AutoTokenizer.from_pretrained(folder).tokenize("12") == ["12"]
    file = convert(folder, tmp_path / "a.gguf")
    assert keys_of(file)["tokenizer.ggml.pre"] == "smollm"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_an_adapter_under_the_step_of_half_precision_survives(dtype, folder, tmp_path):
    def values(model):
        return model.model.layers[0].mlp.up_proj.weight.detach().float()

    opened(folder).to(dtype).save_pretrained(folder)
    adapter = save_adapter(folder, ["up_proj"], lora_alpha=torch.finfo(dtype).eps / 50)
    base = opened(folder).float()
    old = values(base).clone()
    change = values(peft.PeftModel.from_pretrained(base, adapter).merge_and_unload()) - old
    file = convert(folder, tmp_path / "a.gguf", "--adapter", adapter)
    assert len(ModelFile(file).tensor_types) == 2

    def share_of_change(weight):
        return ((weight - old) * change).sum() / change.square().sum()

    assert share_of_change((old + change).to(dtype)) < 0.5
    assert share_of_change(values(cpuops.load_gguf(file))) == pytest.approx(1, abs=0.25)


def test_a_folder_is_replaced_whole_or_not_at_all(folder, tmp_path, capsys, monkeypatch):
    def fail(tokenizer, directory, **_):
        assert (directory / "model.safetensors").exists() and old.keys() < {*out.iterdir()}
        raise OSError("No space left on device")

    out = convert(folder, tmp_path / "out")
    for name in (own := ("notes.txt", "forest.model", "vocab.py")):
        (out / name).write_text("mine")
    old = {path: path.read_bytes() for path in out.iterdir()}
    with monkeypatch.context() as patched:
        patched.setattr(transformers.PreTrainedTokenizerBase, "save_pretrained", fail)
        assert "No space" in error_of(capsys, "convert", folder, out, "--format", "Q8_0")
    assert {path: path.read_bytes() for path in out.iterdir()} == old

    def interrupt_the_last_move(source, target):
        if target == out / "model.safetensors" and source.parent.name == out.name:
            raise KeyboardInterrupt
        return os.replace(source, target)

    with monkeypatch.context() as patched:
        patched.setattr(type(out), "replace", interrupt_the_last_move)
        assert main(["convert", str(folder), str(out), "--format", "Q8_0"]) == 130
    assert {path: path.read_bytes() for path in out.iterdir()} == old

    def interrupt_the_way_back_too(source, target):
        if target == out / "model.safetensors":
            raise KeyboardInterrupt
        return os.replace(source, target)

    with monkeypatch.context() as patched:
        patched.setattr(type(out), "replace", interrupt_the_way_back_too)
        assert main(["convert", str(folder), str(out), "--format", "Q8_0"]) == 130
    (weights,) = out.glob(".saving-replaced-*/*")
    assert weights.read_bytes() == old[out / "model.safetensors"]

    (folder / "chat_template.jinja").unlink()
    convert(folder, out, "--format", "Q8_0")
    assert opened(out).lm_head.format == "Q8_0" and all((out / name).exists() for name in own)
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template is None


SIGNAL_AT_THE_LAST_RENAME = """
import pathlib, signal, sys
number, stock, sys.argv[0] = int(sys.argv.pop()), pathlib.Path.replace, "torch-cpuops"
signal.signal(signal.SIGINT, signal.default_int_handler)
def replace(source, target):
    if target in (out := pathlib.Path(sys.argv[3]), out / "model.safetensors"):
        pathlib.Path.replace = stock
        signal.raise_signal(number)
    return stock(source, target)
pathlib.Path.replace = replace
from torch_cpuops.commands.cli import main
sys.exit(main())
"""


def status_after(number, *arguments):
    command = "convert", *arguments, "--format", "Q8_0", int(number)
    return run_python("-c", SIGNAL_AT_THE_LAST_RENAME, *command).returncode


@pytest.mark.slow
@pytest.mark.parametrize("name", ["out", "out/a.gguf"])
def test_ctrl_c_leaves_the_old_output_and_nothing_else(name, folder, tmp_path):
    old = files_in(convert(folder, tmp_path / "out"))
    assert status_after(signal.SIGINT, folder, tmp_path / name) == 130
    assert files_in(tmp_path / "out") == old


@pytest.mark.slow
def test_a_killed_write_loses_no_file_and_can_be_repeated(folder, tmp_path):
    old = files_in(out := convert(folder, tmp_path / "out"))
    assert status_after(signal.SIGKILL, folder, out) == -signal.SIGKILL
    assert files_in(*out.glob(".saving-replaced-*")) == old
    assert files_in(convert(folder, out)) == old  # and what the killed one left is gone


def test_wrong_destinations(folder, tmp_path, capsys):
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "config.json").write_text('{"model_type": "mine", "epochs": 3}')
    (tmp_path / "folder.gguf").mkdir()
    adapter = shutil.copytree(folder, save_adapter(folder), dirs_exist_ok=True)
    before = files_in(folder)
    for arguments, message in (
        ([folder], "the model itself"),
        ([tmp_path], "holds other files"),
        ([adapter], "holds other files"),
        ([tmp_path / "notes.txt"], "does not end in .gguf"),
        ([tmp_path / "folder.gguf"], "it is a folder"),
        ([tmp_path / "absent/a.gguf"], "no folder for it"),
        ([tmp_path / "out", "--format", "F16"], "only for a GGUF file"),
    ):
        assert message in error_of(capsys, "convert", folder, *arguments)
    assert files_in(folder) == before and len([*tmp_path.iterdir()]) == 5

import re
import runpy
from importlib.util import find_spec

import pytest

from tests.models.pretrained import download, load
from tests.models.small_models import native_calls
from tests.support import ROOT, run_python
from torch_cpuops.commands.cli import main


def output_of(example):
    result = run_python(ROOT / "examples" / example)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize(
    "example", ["drop_in_mlp.py", pytest.param("compile_decode.py", marks=pytest.mark.slow)]
)
def test_examples_match_their_references(example):
    assert float(re.search(r"largest difference: (\S+)", output_of(example))[1]) < 1e-5


@pytest.mark.slow
def test_lora_on_a_real_model_in_4_bits_lowers_the_held_out_loss(monkeypatch, capsys):
    load("HuggingFaceTB/SmolLM2-135M-Instruct")
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr("sys.argv", ["lora.py", "--steps", "2", "--held-out", "1"])
    runpy.run_path(str(ROOT / "examples/lora.py"), run_name="__main__")
    output = capsys.readouterr().out
    before, after, merged = map(float, re.findall(r"(\S+) (?:before|after|merged)\b", output))
    assert after < before and before - merged > 0.5 * (before - after)


@pytest.mark.slow
def test_a_tuned_model_answers_alike_from_its_gguf_file(tmp_path, monkeypatch, capsys):
    download("HuggingFaceTB/SmolLM2-135M-Instruct")
    monkeypatch.setattr("sys.argv", ["hub_to_gguf.py", str(tmp_path / "pebble.gguf")])
    example = runpy.run_path(str(ROOT / "examples/hub_to_gguf.py"), run_name="__main__")
    answers = dict(re.findall(r"^(.+?): (\[.*\])$", capsys.readouterr().out, re.MULTILINE))
    assert "Pebble" not in answers.pop("before")
    speakers = ["merged", "the file", *(["llama.cpp"] if find_spec("llama_cpp") else [])]
    assert answers == dict.fromkeys(speakers, str(list(example["LESSONS"].values())))


@pytest.mark.slow
def test_a_real_embedding_model_keeps_its_embeddings(monkeypatch, capsys):
    download("sentence-transformers/all-MiniLM-L6-v2")
    monkeypatch.setattr("sys.argv", ["embed_sentences.py"])
    runpy.run_path(str(ROOT / "examples/embed_sentences.py"), run_name="__main__")
    output = capsys.readouterr().out
    assert re.search(r"replaced +37 +Linear +R8", output) and output.count("sentences/s") == 2
    assert 0.999 < float(output.split()[-1]) <= 1


@pytest.mark.slow
def test_a_hand_written_block_gets_the_kernels(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["diffusion_block.py", "--tokens", "16"])
    with native_calls() as calls:
        runpy.run_path(str(ROOT / "examples/diffusion_block.py"), run_name="__main__")
    _, dense, packed = map(float, re.findall(r"error (\S+)", capsys.readouterr().out))
    assert dense < 1e-5 and packed < 0.05
    assert calls["situ_glu"] and calls["layer_norm"] and calls["program"]


def test_bad_flags_give_one_line(capsys):
    assert main(["bench", "--threads", "0"]) == 1
    assert capsys.readouterr().err == "torch-cpuops: --threads must be between 1 and 1024, got 0\n"


@pytest.mark.slow
def test_the_demo_checks_and_times_every_core_op(capsys):
    assert main(["bench"]) == 0
    timed = set(re.findall(r"^(\w+) .*\dx$", capsys.readouterr().out, re.MULTILINE))
    assert timed >= {"silu_and_mul", "situ_glu", "gated_delta_rule", "pq2_gemm"}


@pytest.mark.slow
@pytest.mark.parametrize("example", ["quantize_model.py", "embed_sentences.py"])
def test_the_demo_succeeds_offline(tmp_path, example):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
    result = run_python(ROOT / "examples" / example, "--optional", **offline)
    assert result.returncode == 0
    assert "cannot be downloaded" in result.stderr

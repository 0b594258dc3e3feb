"""Which instruction set is chosen, how another is forced, and what `info` says of them."""

import pytest
import torch

import torch_cpuops as cpuops
from tests.support import run_python, using_isa
from torch_cpuops.commands.cli import main

ops = torch.ops.cpuops

# What each set needs, fastest first, as PyTorch's own detection names it.
AVX2 = {"avx2", "fma3", "f16c"}
SKYLAKE = AVX2 | {"avx512_f", "avx512_bw", "avx512_vl", "avx512_dq"}
NEEDS = {
    "avx512_bf16": SKYLAKE | {"avx512_vnni", "avx512_bf16"},
    "avx512": SKYLAKE | {"avx512_vnni"},
    "avx512_bw": SKYLAKE,
    "avx_vnni": AVX2 | {"avx_vnni"},
    "avx2": AVX2,
    "neon_dot": {"neon", "dot"},
    "neon": {"neon"},
    "portable": set(),
}
FEATURES = {name for name, present in torch.cpu.get_capabilities().items() if present}
RUNNABLE = [name for name, needs in NEEDS.items() if needs <= FEATURES]


def facts_of(info):
    return {line[:16].strip(): line[17:] for line in info.splitlines()}


def test_the_widest_set_that_rounds_as_usual_is_the_default():
    assert ops._supported_isas(with_opt_in=True) == RUNNABLE
    with using_isa(""):
        assert cpuops.isa() == next(name for name in RUNNABLE if name != "avx512_bf16")


@pytest.mark.parametrize("name", NEEDS)
def test_each_set_is_forced_by_its_name_or_refused(name):
    if name in RUNNABLE:
        with using_isa(name):
            assert cpuops.isa() == name
    else:
        with pytest.raises(ValueError, match=f"got '{name}'"):
            ops._select_isa(name)


def test_environment_switches_and_info():
    result = run_python("-m", "torch_cpuops", "info", CPUOPS_ISA="portable", CPUOPS_DISABLE="1")
    facts = facts_of(result.stdout)
    assert facts["torch"] == torch.__version__
    assert facts["instruction set"].startswith("portable")
    assert facts["kernels"].startswith("off")
    assert int(facts["threads"]) >= 1


def test_an_instruction_set_that_the_cpu_lacks_is_an_error():
    lacking = "avx2" if "neon" in RUNNABLE else "neon"
    result = run_python("-c", "import torch_cpuops", CPUOPS_ISA=lacking)
    assert result.returncode != 0
    assert f"portable), got '{lacking}'" in result.stderr


def test_info_names_the_features_that_no_kernel_uses(monkeypatch, capsys):
    def facts_with(**features):
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
        assert main(["info"]) == 0
        return facts_of(capsys.readouterr().out)

    facts = facts_with(avx2=True, amx_int8=True, amx_bf16=False, i8mm=True)
    assert facts["unused"].startswith("amx_int8, i8mm (")
    assert facts.get("opt-in", "").startswith("avx512_bf16") == ("avx512_bf16" in RUNNABLE)
    assert "unused" not in facts_with(avx2=True, avx512_vnni=True, dot=True)

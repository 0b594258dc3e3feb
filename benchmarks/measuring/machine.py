"""What a run's figures were measured on."""

import platform
import re
import subprocess
from pathlib import Path

import onnxruntime
import torch

import torch_cpuops as cpuops

from .report import Row

# A virtual machine hides the product's name, but not its family and model.
_INTEL_MODELS = {
    106: "Ice Lake",
    143: "Sapphire Rapids",
    173: "Granite Rapids",
    207: "Emerald Rapids",
}


def _cpuinfo(field: str) -> str:
    found = re.search(rf"^{field}\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return found[1] if found else ""


def cpu_class() -> str:
    family, model, flags = _cpuinfo("cpu family"), _cpuinfo("model"), _cpuinfo("flags").split()
    match _cpuinfo("vendor_id"), family, model:
        case "AuthenticAMD", "25", _:
            return "Zen 4" if "avx512f" in flags else "Zen 3"
        case "AuthenticAMD", "26", _:
            return "Zen 5"
        case "GenuineIntel", "6", "85":
            return "Cascade Lake" if "avx512_vnni" in flags else "Skylake"
        case "GenuineIntel", "6", _ if int(model) in _INTEL_MODELS:
            return _INTEL_MODELS[int(model)]
        case "", _, _:
            return f"{platform.machine()} {_cpuinfo('CPU part')}"
        case vendor, _, _:
            return f"{vendor} {family}-{model}"


def describe() -> Row:
    commit = ["git", "describe", "--always", "--dirty", "--abbrev=7", "--exclude=*"]
    described = subprocess.run(commit, cwd=Path(__file__).parent, capture_output=True, text=True)
    return {
        "class": cpu_class(),
        "cpu": _cpuinfo("model name") or platform.machine(),
        "isa": cpuops.isa(),
        "threads": torch.get_num_threads(),
        "commit": described.stdout.strip() or "unknown",
        "torch": torch.__version__,
        "ATen kernels": torch.backends.cpu.get_cpu_capability(),
        "onnxruntime": onnxruntime.__version__,
    }

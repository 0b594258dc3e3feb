"""A model that cannot fit is refused before its weights are read."""

import math

import pytest
import torch

from torch_cpuops.commands.cli import main
from torch_cpuops.gguf import load_gguf, memory

from .tiny_models import Recipe, TinyModel

MEMINFO = {"proc/meminfo": "MemFree: 1 kB\nMemAvailable:   900 kB\nSwapFree:  100 kB\n"}
SWAP = 102_400


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    contents = TinyModel(Recipe("qwen3moe", "Q4_K", tied=True)).contents
    return contents.write(tmp_path_factory.mktemp("memory") / "model.gguf"), contents.tensors


@pytest.mark.parametrize(("packed", "dtype"), [(True, torch.float32), (False, torch.bfloat16)])
def test_refuses_exactly_what_does_not_fit(file, monkeypatch, packed, dtype):
    path, tensors = file
    needed = sum(
        tensor.data.nbytes if packed else 2 * math.prod(tensor.shape) for tensor in tensors.values()
    )
    monkeypatch.setattr(memory, "available_bytes", lambda: needed)
    load_gguf(path, packed=packed, dtype=dtype)

    monkeypatch.setattr(memory, "available_bytes", lambda: needed - 1)
    monkeypatch.setattr("torch_cpuops.gguf.model.read_tensor", None)
    with pytest.raises(ValueError, match=rf"model.gguf: the model needs {needed / 1e6:.1f} MB"):
        load_gguf(path, packed=packed, dtype=dtype)


def test_the_check_can_be_overridden(file, monkeypatch, capsys):
    path, _ = file
    monkeypatch.setattr(memory, "available_bytes", lambda: 1_500_000)
    with pytest.raises(ValueError, match=r"1.5 MB is available.*check_memory=False"):
        load_gguf(path)
    load_gguf(path, check_memory=False)
    with pytest.raises(ValueError, match="check_memory is 'no'"):
        load_gguf(path, check_memory="no")

    command = ["generate", str(path), "--raw", "-p", "hello", "-n", "2", "--seed", "0"]
    assert main(command)
    assert "--no-memory-check" in capsys.readouterr().err
    assert not main([*command, "--no-memory-check"])
    assert "prefill:" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, math.inf),
        (MEMINFO, 921_600 + SWAP),
        (
            {
                **MEMINFO,
                "proc/self/cgroup": "0::/outer/inner\n",
                "sys/fs/cgroup/outer/inner/memory.max": "max\n",
                "sys/fs/cgroup/outer/inner/memory.stat": "anon 5\n",
                "sys/fs/cgroup/outer/memory.max": "5000\n",
                "sys/fs/cgroup/outer/memory.stat": "anon_thp 7\nanon 1000\nfile 4000\n",
            },
            4000 + SWAP,
        ),
        (
            {
                **MEMINFO,
                "proc/self/cgroup": "5:cpu:/\n4:memory:/docker/unseen\n",
                "sys/fs/cgroup/memory/memory.limit_in_bytes": "5000\n",
                "sys/fs/cgroup/memory/memory.stat": "total_cache 3000\ntotal_rss 2000\n",
            },
            3000 + SWAP,
        ),
    ],
    ids=["not Linux", "no cgroup", "cgroup 2", "cgroup 1"],
)
def test_available_memory(tmp_path, files, expected):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory.available_bytes(tmp_path) == expected

"""The commands keep within a container's CPU quota, here on a host of 64 cores."""

import re

import pytest
import torch

from torch_cpuops.commands import bench, threads
from torch_cpuops.commands.cli import main

TWO = {"proc/self/cgroup": "0::/\n", "sys/fs/cgroup/cpu.max": "200000 100000\n"}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    count = [64]
    monkeypatch.setattr(torch, "get_num_threads", lambda: count[-1])
    monkeypatch.setattr(torch, "set_num_threads", count.append)
    monkeypatch.setattr(threads, "_ROOT", tmp_path)
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    return write


def version_1(quota):
    return {
        "proc/self/cgroup": "5:cpuset:/\n4:cpu,cpuacct:/docker/unseen\n0::/\n",
        "sys/fs/cgroup/cpu/cpu.cfs_quota_us": f"{quota}\n",
        "sys/fs/cgroup/cpu/cpu.cfs_period_us": "50000\n",
    }


NESTED = {
    "proc/self/cgroup": "0::/a/b/c\n",
    "sys/fs/cgroup/a/b/c/cpu.max": "max 100000\n",
    "sys/fs/cgroup/a/b/cpu.max": "800000 100000\n",
    "sys/fs/cgroup/a/cpu.max": "350000 100000\n",
}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        *[({}, 64), (TWO, 2), (NESTED, 3)],
        *[(version_1(quota), n) for quota, n in ((200000, 4), (1000, 1), (-1, 64), (10**7, 64))],
    ],
)
def test_info_shows_the_quota(machine, capsys, files, expected):
    machine(files)
    assert main(["info"]) == 0
    assert re.search(rf"threads +{expected}\n", capsys.readouterr().out)


@pytest.mark.parametrize("command", ["bench", "generate"])
@pytest.mark.parametrize(
    ("flags", "variable", "expected"), [([], "", 2), (["-t", "5"], "", 5), ([], "64", 64)]
)
def test_the_user_overrides_it(machine, monkeypatch, path, command, flags, variable, expected):
    machine(TWO)
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    for cases in ("_activations", "_delta_rule", "_gemm"):
        monkeypatch.setattr(bench, cases, list)
    main([command, *([] if command == "bench" else [str(path)]), *flags])
    assert torch.get_num_threads() == expected

"""The checks run in one launch of two gloo processes, which meet in a file and talk on loopback."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import run_python

from .worker import CHECKS


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    loopback = "lo0" if sys.platform == "darwin" else "lo"

    def launch(rank):
        arguments = ("-m", "tests.distributed.worker", rank, folder)
        process = run_python(*arguments, GLOO_SOCKET_IFNAME=loopback, OMP_NUM_THREADS="1")
        report = folder / f"{rank}.json"
        return process, json.loads(report.read_text()) if report.exists() else {}

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(launch, range(2)))


@pytest.mark.parametrize("name", CHECKS)
def test_on_both_ranks(ranks, name):
    for process, failures in ranks:
        if failure := failures.get(name, f"it never ended:\n{process.stderr}"):
            pytest.fail(failure, pytrace=False)


def test_both_ranks_exit_cleanly(ranks):
    for process, _ in ranks:
        assert process.returncode == 0, process.stderr

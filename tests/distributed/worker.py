"""One of two ranks. It runs every check, and writes down what failed.

python -m tests.distributed.worker RANK FOLDER [PART OF A NAME]
"""

import json
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import torch
from torch import distributed

from . import layer_checks, model_checks, op_checks

CHECKS = {
    name.removeprefix("check_"): check
    for module in (op_checks, layer_checks, model_checks)
    for name, check in vars(module).items()
    if name.startswith("check_")
}


def main(rank, folder, only=""):
    meeting, patience = f"file://{folder}/meeting", timedelta(seconds=120)
    distributed.init_process_group("gloo", meeting, patience, world_size=2, rank=int(rank))
    mesh = distributed.init_device_mesh("cpu", (2,))
    failures = {}
    for name in (name for name in CHECKS if only in name):
        torch.manual_seed(0)
        try:
            CHECKS[name](mesh)
            failures[name] = None
        except BaseException:  # pytest's failures are no Exception
            failures[name] = traceback.format_exc()
        Path(folder, f"{rank}.json").write_text(json.dumps(failures))
    distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])

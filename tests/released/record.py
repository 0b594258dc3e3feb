"""Records what a release stores and offers: `python -m tests.released.record NAME`.

Run it on the release's own code, and name the folder after its commit. A recording never changes.
"""

import json
import sys
from pathlib import Path

import torch

from tests.released import interface
from tests.released.subjects import EXPORTED, SUBJECTS, results_of


def record(folder):
    folder.mkdir(parents=True)
    for name, (build, make_inputs) in SUBJECTS.items():
        torch.manual_seed(0)
        module, inputs = build(), make_inputs()
        torch.save(module, folder / f"{name}.pickle.pt")
        torch.save(module.state_dict(), folder / f"{name}.state.pt")
        torch.save((inputs, results_of(module, inputs)), folder / f"{name}.call.pt")
        if name in EXPORTED:
            program = torch.export.export(module, tuple(inputs))
            for node in program.graph.nodes:
                node.meta.pop("stack_trace", None)  # it holds the recording machine's paths
            torch.export.save(program, folder / f"{name}.pt2")
    offered = {
        "signatures": interface.signatures(),
        "schemas": interface.schemas(),
        "flags": interface.flags(),
    }
    for kind, entries in offered.items():
        lines = (f" {json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items())
        (folder / f"{kind}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    record(Path(__file__).with_name("recordings") / sys.argv[1])

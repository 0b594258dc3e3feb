"""Checks that a per-ISA object cannot run on a CPU that did not choose it."""

from __future__ import annotations

import re
from pathlib import Path

from builds import Build, CheckFailed, run

# Each must be refused, with a message that holds the key.
PLANTED_FAULTS = {
    "exports weak code": "namespace cpuops::avx512_bw { inline void f() {} auto* used = f; }",
    "outside its namespace": "void helper() {}",
    "static initializer": "int read(); namespace cpuops::avx512_bw { int value = read(); }",
    "vpdpbusd": 'asm("vpdpbusd %zmm0, %zmm1, %zmm2");',  # VNNI
    "vpermb": 'asm("vpermb %zmm0, %zmm1, %zmm2");',  # VBMI
    "vdpbf16ps": 'asm("vdpbf16ps %zmm0, %zmm1, %zmm2");',  # BF16
    "vgf2p8affineqb": 'asm("vgf2p8affineqb $0, %zmm0, %zmm1, %zmm2");',  # GFNI
}


def check_object(path: Path, isa: str) -> None:
    """See Note [Code in per-ISA objects]."""
    for line in run("nm", "--demangle", "--extern-only", "--defined-only", path).splitlines():
        _, kind, name = line.split(maxsplit=2)
        if kind == "W":
            raise CheckFailed(f"{path} exports weak code: {name}")
        if kind == "T" and not name.startswith(f"cpuops::{isa}::"):
            raise CheckFailed(f"{path} exports code outside its namespace: {name}")
    if re.search(r"\.(init_array|ctors)", run("readelf", "--sections", "--wide", path)):
        raise CheckFailed(f"{path} has a static initializer")


def check_objects(build: Build) -> str:
    objects = [(path, isa) for isa in build.targets for path in build.kernels(isa)]
    for path, isa in objects:
        check_object(path, isa)
    return f"{len(objects)} objects have no weak code and no static initializer\n"


def check_planted_faults(build: Build) -> str:
    for index, (complaint, code) in enumerate(PLANTED_FAULTS.items()):
        source = build.folder / f"fault{index}.cpp"
        source.write_text(code)
        try:
            check_object(*build.compile([source], "faults", build.flags("avx512_bw")), "avx512_bw")
        except CheckFailed as failure:
            if complaint not in str(failure):
                raise
        else:
            raise CheckFailed(f"a planted fault went unnoticed: {code}")
    return f"{len(PLANTED_FAULTS)} planted faults are refused\n"

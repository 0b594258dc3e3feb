"""Checks that a per-ISA object cannot run on a CPU that did not choose it."""

from __future__ import annotations

import re
from pathlib import Path

from builds import Build
from commands import CheckFailed, run

# The oldest CPU that picks each set, in the assembler's words.
HASWELL = "generic64+avx2+fma+f16c+bmi+bmi2+lzcnt+popcnt+movbe"
SKYLAKE = f"{HASWELL}+avx512f+avx512cd+avx512bw+avx512vl+avx512dq"
OLDEST_CPU = {
    "avx2": HASWELL,
    "avx_vnni": f"{HASWELL}+avx_vnni",
    "avx512_bw": SKYLAKE,
    "avx512": f"{SKYLAKE}+avx512_vnni",  # Cascade Lake
    "avx512_bf16": f"{SKYLAKE}+avx512_vnni+avx512_bf16",  # Cooper Lake
}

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
    if isa in OLDEST_CPU:
        check_instructions(path, OLDEST_CPU[isa])


def check_instructions(path: Path, cpu: str) -> None:
    """Hands the object's instructions back to the assembler, which refuses what `cpu` lacks."""
    listing = run("objdump", "--disassemble", "--no-addresses", "--no-show-raw-insn", path)
    listing = re.sub("<.*>", ".", listing)  # where a jump leads is of no matter
    listing = listing.replace("data16 ", "")  # a repeated prefix, which only padding has
    instructions = {line for line in listing.splitlines() if line.startswith("\t")}
    source = path.with_suffix(".s")
    source.write_text("".join(f"{line}\n" for line in sorted(instructions)))
    run("as", f"-march={cpu}", source, "-o", path.with_suffix(".again"))


def check_objects(build: Build) -> str:
    objects = [(step.output, isa) for isa in build.targets for step in build.kernels(isa)]
    for path, isa in objects:
        check_object(path, isa)
    return f"{len(objects)} objects have no weak code and no static initializer\n"


def check_planted_faults(build: Build) -> str:
    for index, (complaint, code) in enumerate(PLANTED_FAULTS.items()):
        source = build.folder / f"fault{index}.cpp"
        source.write_text(code)
        path = source.with_suffix(".o")
        run(*build.command(build.targets["avx512_bw"].flags), "-c", source, "-o", path)
        try:
            check_object(path, "avx512_bw")
        except CheckFailed as failure:
            if complaint not in str(failure):
                raise
        else:
            raise CheckFailed(f"a planted fault went unnoticed: {code}")
    return f"{len(PLANTED_FAULTS)} planted faults are refused\n"

"""The shim compiles, with no warning, for systems that cannot run here. It has no engine to link to."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import ROOT, run

import llamapy

# The first bytes of an object file, and of its name for the processor.
TARGETS = {
    "aarch64-macos.13.3": (bytes.fromhex("cffaedfe"), 4, bytes.fromhex("0c000001")),
    "aarch64-linux-gnu": (b"\x7fELF", 18, bytes.fromhex("b700")),
}


@pytest.mark.parametrize("target", TARGETS)
def test_the_shim_compiles(target, tmp_path):
    include = llamapy.engine().prefix / "include"
    outputs = ["--python", tmp_path / "native.py", "--table", tmp_path / "mirror.inc"]
    run(sys.executable, ROOT / "scripts/generate_mirror.py", include, *outputs)
    command = [os.environ["LLAMAPY_TEST_ZIG_PYTHON"], "-m", "ziglang", "c++", "-target", target, "-std=c++17"]
    command += [
        "-O1",
        "-Wall",
        "-Wextra",
        "-Werror",
        "-Wno-deprecated-declarations",
        "-Wno-nullability-completeness",
    ]
    command += [
        "-isystem",
        include,
        f"-I{tmp_path}",
        "-DLLAMAPY_MTMD",
        "-DLLAMAPY_NEON",
        "-DINSTRUCTION_SET=neon",
    ]

    def compiled(source):
        run(*command, "-c", source, "-o", tmp_path / f"{source.stem}.o")
        return (tmp_path / f"{source.stem}.o").read_bytes()

    magic, offset, processor = TARGETS[target]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compiled, ROOT.glob("native/**/*.cpp")))
    assert objects and all(each.startswith(magic) and each.startswith(processor, offset) for each in objects)

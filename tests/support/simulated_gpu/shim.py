"""Compiles shim.cpp, once for each version of it and of torch, and loads it. This module imports no torch."""

import ctypes
import hashlib
import os
import subprocess
from pathlib import Path

SOURCE = Path(__file__).with_name("shim.cpp")
ROOT = SOURCE.parents[3]
CACHE = ROOT / ".cache/simulated-gpu"

# The functions that shim.cpp exports, once `load` has run.
library = None


def build(torch_folder):
    key = hashlib.sha256(SOURCE.read_bytes() + (torch_folder / "version.py").read_bytes()).hexdigest()
    built = CACHE / f"shim-{key[:16]}.so"
    if not built.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        # Another process may be building it too, and must never load half a file.
        draft = built.with_suffix(f".{os.getpid()}")
        flags = ["-std=c++20", "-shared", "-fPIC", f"-I{torch_folder}/include", f"-L{torch_folder}/lib"]
        subprocess.run(["g++", *flags, SOURCE, "-lc10", "-ltorch_cpu", "-o", draft], check=True)
        draft.rename(built)
    return built


def load(torch_folder):
    """Call it before torch is imported, because torch looks for its CUDA hooks only once."""
    global library
    ctypes.CDLL(str(torch_folder / "lib/libtorch_global_deps.so"), ctypes.RTLD_GLOBAL)
    ctypes.CDLL(str(torch_folder / "lib/libtorch_cpu.so"))
    library = ctypes.PyDLL(str(build(torch_folder)))
    pointer, number = ctypes.c_void_p, ctypes.c_int64
    for name, arguments, result in (
        ("view_on_host", [pointer, pointer], None),
        ("view_on_gpu", [pointer, pointer], None),
        ("bytes_to_claim", [pointer], number),
        ("allocated", [], number),
        ("peak", [], number),
        ("reset_peak", [], None),
        ("current_stream", [], number),
        ("set_stream", [number], None),
    ):
        function = getattr(library, name)
        function.argtypes, function.restype = arguments, result

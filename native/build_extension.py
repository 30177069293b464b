"""Describes the extension to cffi. Each header in src/extension is also its cdef."""

from pathlib import Path

from cffi import FFI

SOURCE = Path("native/src")
HEADERS = [
    SOURCE / "common/protocol.h",
    SOURCE / "common/rights.h",
    SOURCE / "common/git_index.h",
    *sorted(SOURCE.glob("extension/*.h")),
]

ffi = FFI()
for header in HEADERS:
    lines = header.read_text().splitlines()
    ffi.cdef("\n".join(line for line in lines if not line.startswith("#")))

ffi.set_source(
    "corral_native._core",
    "".join(f'#include "{header.relative_to(SOURCE)}"\n' for header in HEADERS),
    sources=[
        str(c) for part in ("extension", "common") for c in sorted(SOURCE.glob(f"{part}/*.c"))
    ],
    include_dirs=[str(SOURCE)],
    define_macros=[("_GNU_SOURCE", "1")],
    extra_compile_args=["-std=gnu11", "-O2", "-Wall", "-Wextra"],
    py_limited_api=True,
)

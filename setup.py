"""Builds the cffi extension, and links the cell program beside it."""

import os
from pathlib import Path

from setuptools import setup
from setuptools.command.build_ext import build_ext

CELL = "corral-cell"
CELL_SOURCES = sorted(
    str(path) for folder in ("cell", "common") for path in Path("native/src", folder).rglob("*.c")
)
CELL_FLAGS = ["-std=gnu11", "-O2", "-Wall", "-Wextra", "-D_GNU_SOURCE", "-fstack-protector-strong"]


class BuildWithCell(build_ext):
    def build_extensions(self) -> None:
        super().build_extensions()
        objects = self.compiler.compile(
            CELL_SOURCES,
            output_dir=os.path.join(self.build_temp, "program"),
            include_dirs=["native/src"],
            extra_postargs=CELL_FLAGS,
        )
        self.compiler.link_executable(
            objects,
            CELL,
            output_dir=os.path.join(self.build_lib, "corral_native"),
            extra_postargs=[
                "-Wl,-z,relro,-z,now",
                "-pthread",
                *os.environ.get("LDFLAGS", "").split(),
            ],
        )

    def copy_extensions_to_source(self) -> None:
        super().copy_extensions_to_source()
        self.copy_file(os.path.join(self.build_lib, "corral_native", CELL), "native/corral_native")


setup(
    cffi_modules=["native/build_extension.py:ffi"],
    cmdclass={"build_ext": BuildWithCell},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)

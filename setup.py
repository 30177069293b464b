"""Builds the cffi extension, and links the cell program beside it."""

import os
import platform
import sys
import tomllib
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


def dependencies() -> list[str]:
    """pyghostty has only wheels, and no environment marker can tell glibc from musl. But Corral has
    C of its own, so it is built for the kind of host that it will run on, and can look."""
    settings = tomllib.loads(Path("pyproject.toml").read_text(encoding="utf-8"))
    required: list[str] = settings["tool"]["corral"]["dependencies"]
    libc, version = platform.libc_ver()
    is_recent_glibc = libc == "glibc" and [int(n) for n in version.split(".")[:2]] >= [2, 27]
    is_64_bit = sys.maxsize > 2**32
    if is_recent_glibc and is_64_bit and platform.machine() in ("x86_64", "aarch64"):
        required += settings["project"]["optional-dependencies"]["screen"]
    return required


setup(
    install_requires=dependencies(),
    cffi_modules=["native/build_extension.py:ffi"],
    cmdclass={"build_ext": BuildWithCell},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)

"""Builds the cffi extension, and links the cell program beside it."""

import os
import platform
import sys
import tomllib
from pathlib import Path

from setuptools import setup
from setuptools.command.build_ext import build_ext

CELL = "corral-cell"
FLAGS = [
    *("-std=gnu11", "-O2", "-Wall", "-Wextra", "-D_GNU_SOURCE", "-fstack-protector-strong"),
    # The same objects go into the preloaded library, which keeps only what a keeper calls, and
    # whose names must not take the place of the shell's own.
    *("-fPIC", "-fvisibility=hidden", "-ffunction-sections", "-fdata-sections"),
]
LINK_FLAGS = ["-Wl,-z,relro,-z,now", "-pthread", *os.environ.get("LDFLAGS", "").split()]
EMBEDDING = r"""
__asm__(".pushsection .rodata\n"
        ".global shell_library, shell_library_end\n"
        "shell_library: .incbin \"{path}\"\n"
        "shell_library_end:\n"
        ".popsection");
"""


def sources(*folders: str) -> list[str]:
    return sorted(str(c) for folder in folders for c in Path("native/src", folder).rglob("*.c"))


class BuildWithCell(build_ext):
    def build_extensions(self) -> None:
        super().build_extensions()
        objects = self.compile_for_cell(sources("cell", "common"))
        if platform.libc_ver()[0] == "glibc":
            objects += self.embed_shell_library(objects)
        self.compiler.link_executable(
            objects,
            CELL,
            output_dir=os.path.join(self.build_lib, "corral_native"),
            extra_postargs=LINK_FLAGS,
        )

    def compile_for_cell(self, files: list[str]) -> list[str]:
        objects: list[str] = self.compiler.compile(
            files,
            output_dir=os.path.join(self.build_temp, "program"),
            include_dirs=["native/src"],
            extra_postargs=FLAGS,
        )
        return objects

    def embed_shell_library(self, cell_objects: list[str]) -> list[str]:
        """An object that holds the library which a keeper preloads into a shell."""
        library = Path(self.build_temp, "corral-shell.so")
        # Not `link_shared_object`: Python's flags for that may add a folder to search at run time.
        self.compiler.link_executable(
            [*self.compile_for_cell(sources("preload")), *cell_objects],
            str(library),
            extra_postargs=["-shared", "-ldl", "-Wl,--gc-sections,--strip-debug", *LINK_FLAGS],
        )
        source = library.with_suffix(".c")
        source.write_text(EMBEDDING.format(path=library))
        return self.compile_for_cell([str(source)])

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

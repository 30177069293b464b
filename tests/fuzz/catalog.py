"""The fuzz targets, one module each in targets/.

A module has SEEDS, and WORDS that the fuzzer may splice in. It has either `check(data)`, or
SOURCES: the C to compile with the file of the same name.
"""

import importlib
import subprocess
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
NAMES = sorted(path.stem for path in (HERE / "targets").glob("*.py"))


def load(name):
    return importlib.import_module(f"fuzz.targets.{name}")


def compile_target(name, program, *compiler):
    native = ROOT / "native/src"
    flags = "-std=gnu11 -D_GNU_SOURCE -O1 -g -Wall -Wextra -Werror -fno-sanitize-recover=all"
    sources = [HERE / f"targets/{name}.c", *(native / source for source in load(name).SOURCES)]
    argv = [*compiler, *flags.split(), "-fsanitize=address,undefined", f"-I{native}", *sources]
    subprocess.run([*argv, "-o", program], check=True)


def write_seeds(name, folder):
    paths = []
    for number, seed in enumerate(load(name).SEEDS):
        paths.append(folder / f"seed-{number}")
        paths[-1].write_bytes(seed)
    return paths

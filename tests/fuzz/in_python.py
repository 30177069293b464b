"""A Python target as a libFuzzer program. Takes its name, then libFuzzer's own arguments."""

import sys

import atheris

from fuzz import catalog

with atheris.instrument_imports(include=["corral_daemon", "corral_native", "h11", "fuzz"]):
    target = catalog.load(sys.argv.pop(1))
atheris.Setup(sys.argv, target.check)
atheris.Fuzz()

"""Packs program.py and the modules that it needs into one file, which runs in any sandbox.

A sandbox may hide the folder that Corral is installed in, and its libraries are slow to import. So
the file holds the modules' source, and needs only a bare Python. Whatever else they import serves
annotations, or functions that the program never calls, and is replaced by a placeholder.
"""

import functools
import os
import shlex
import sys
from pathlib import Path

import corral_daemon

# Each comes after those that it uses.
_MODULES = (
    "base.limits",
    "base.text",
    "executor.files",
    *(f"handlers.patch.{name}" for name in "pacing language matching edit plan program".split()),  # noqa: SIM905
)

# To the shell, the second line is a command. To Python, it opens a string.
_HEAD = '''#!/bin/sh
""":"
python={python}
true 2>/dev/null <"$python" || python=python3
exec "$python" -IS "$0" "$@"
"""
'''
_LOADER = """
import builtins, sys

class Placeholder:
    def __getattr__(self, name):
        return sys.modules.get(f"{self.path}.{name}", object)

def load(name, globals=None, locals=None, fromlist=(), level=0):
    if name in SOURCES:
        return sys.modules[name]
    if not name.startswith(("corral", "trio", "msgspec")):
        return __import__(name, globals, locals, fromlist, level)
    package = Placeholder()
    package.path = name
    return package

for name, source in SOURCES.items():
    module = sys.modules[name] = type(sys)(name)
    module.__builtins__ = {**vars(builtins), "__import__": load}
    exec(compile(source, name, "exec"), vars(module))
sys.exit(module.main())
"""


@functools.cache
def programs() -> dict[str, str]:
    """The file's text, under each name that models call it by."""
    top = Path(corral_daemon.__file__).parent
    sources = {
        f"corral_daemon.{name}": (top / f"{name.replace('.', '/')}.py").read_text("utf-8")
        for name in _MODULES
    }
    head = _HEAD.format(python=shlex.quote(os.path.realpath(sys.executable)))
    return {
        "apply_patch": f"{head}SOURCES = {sources!a}\n{_LOADER}",
        "applypatch": '#!/bin/sh\nexec "${0%/*}/apply_patch" "$@"\n',
    }

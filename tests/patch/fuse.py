"""Makes a real daemon die, stop or fail at a chosen one of the steps that change files."""

import json

from patch.helpers import fill

# Runs in the daemon. A write of several bytes is half done when the fuse blows.
_SITE = """
import json, os, signal
from corral_native import cell

FUSE = os.environ["TEST_FUSE"]

def burn(name, half_do=None):
    try:
        with open(FUSE) as file:
            steps, action, only = json.load(file)
    except (FileNotFoundError, ValueError):
        return
    if only and name not in only:
        return
    if steps or action != "keep failing":
        with open(FUSE, "w") as file:
            json.dump([steps - 1, action, only], file)
    if steps:
        return
    if half_do:
        half_do()
    if action == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif action == "stop":
        signal.raise_signal(signal.SIGSTOP)
    else:
        raise OSError(5, "Input/output error")

def wrap(name):
    real = getattr(os, name)
    def call(*args, **options):
        target = os.readlink(f"/proc/self/fd/{args[0]}") if type(args[0]) is int else args[0]
        if any(own in str(target) for own in ("/checkpoints/", "/protection/")):  # No patch's.
            return real(*args, **options)
        half = lambda: real(args[0], args[1][: len(args[1]) // 2], args[2])
        burn(name, half if name == "pwrite" else None)
        return real(*args, **options)
    setattr(os, name, call)

for name in ("pwrite", "ftruncate", "fchmod", "rename", "link", "unlink", "rmdir"):
    wrap(name)

def send(socket, type, values, *rest, real=cell.send):
    if type.name.startswith("FILE_") and (type.name != "FILE_OPEN" or values[0] & os.O_CREAT):
        burn(type.name)
    return real(socket, type, values, *rest)

cell.send = send
"""


class Fuse:
    def __init__(self, root):
        fill(root, {"site/sitecustomize.py": _SITE})
        self._path = root / "site/fuse"
        self.variables = {"PYTHONPATH": str(root / "site"), "TEST_FUSE": str(self._path)}

    def set(self, steps, action="kill", only=()):
        """Let that many steps go by, counting only those of these names if any are given."""
        self._path.write_text(json.dumps([steps, action, only]))

    def has_blown(self):
        """Also takes the fuse out."""
        steps = json.loads(self._path.read_text())[0]
        self._path.unlink()
        return steps < 0


def journals(daemon):
    return sorted(daemon.state.glob("journal/*"))

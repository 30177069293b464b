"""One name for each tool, where there are no namespaces. None depends on the tools' order."""

import hashlib
import itertools
import re
from collections import Counter
from collections.abc import Collection

from corral_daemon.tools.spec import Key

# Some endpoints refuse a digit or a dash in front.
_VALID = re.compile(r"[A-Za-z_][A-Za-z0-9_-]*")


def flat_names(keys: Collection[Key], length: int) -> dict[Key, str]:
    """Of those that would have the same name, only a tool with no namespace keeps it."""
    uses = Counter(key.flat for key in keys)
    names = {
        key: key.flat
        for key in keys
        if len(key.flat) <= length
        and _VALID.fullmatch(key.flat)
        and (uses[key.flat] == 1 or key.namespace is None)
    }
    taken = set(names.values())
    for key in sorted((key for key in keys if key not in names), key=str):
        marked = (_marked(key, length, attempt) for attempt in itertools.count())
        names[key] = next(name for name in marked if name not in taken)
        taken.add(names[key])
    return names


def _marked(key: Key, length: int, attempt: int) -> str:
    """The namespace gives way first, as the tool's own name tells the model more."""
    mark = "_" + hashlib.sha256(f"{key} {attempt}".encode()).hexdigest()[:8]
    room = length - len(mark)
    namespace = key.namespace and key.namespace[: max(room - len(key.name) - 2, room // 3)]
    stem = Key(namespace, key.name).flat
    return (stem if _VALID.fullmatch(stem) else f"_{stem}")[:room] + mark

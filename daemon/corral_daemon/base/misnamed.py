"""Files that were meant to be read, and whose names keep them from it."""

import os

from corral_daemon.base import spelling
from corral_daemon.base.config import invalid

# What editors and file dialogs add, and what other agents use. A `.bak` or `.off` is put aside.
_EXTENSIONS = {"json", "jsonc", "json5", "toml", "yaml", "yml", "txt", "conf", "ini"}
_RULES_EXTENSIONS = {"rules", "rule", "star", "starlark", "bzl", "policy", "codexpolicy"}


def _listed(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:  # Reading the real files says why, if it matters.
        return []


def _parts(name: str) -> tuple[str, set[str]]:
    stem, *extensions = name.split(".")
    return stem, set(map(spelling.folded, extensions))


def _passes_for(name: str, wanted: str) -> bool:
    (stem, extensions), (wanted_stem, wanted_extensions) = _parts(name), _parts(wanted)
    is_same = spelling.folded(stem) == wanted_stem or spelling.is_slip(stem, wanted_stem)
    return is_same and all(
        extension in _EXTENSIONS or any(spelling.is_slip(extension, e) for e in wanted_extensions)
        for extension in extensions
    )


def check_folder(folder: str, *wanted: str) -> list[str]:
    """Refuses a near miss of one of the `wanted` that is absent. Returns the folder's names."""
    names = _listed(folder)
    for right in wanted:
        for name in () if right in names else names:
            path = os.path.join(folder, name)
            # `hook` may be a script, and `hooks` a folder of them.
            if _passes_for(name, right) and ("." in name or "." not in right):
                raise invalid(path, f"it is not read under that name; Corral reads {right}")
    return names


def check_config_folder(folder: str) -> None:
    for name in check_folder(folder, "hooks.json", "config.toml", "rules"):
        path = os.path.join(folder, name)
        if name.endswith(".rules") and name[0] != "." and not _is_linked(path, folder):
            raise invalid(path, "it is not read there; move it into the folder `rules`")
        if name == "settings.json" and not os.path.lexists(os.path.join(folder, "hooks.json")):
            raise invalid(path, "it is not read; hooks go in hooks.json")
        if name == "requirements.toml" and not _is_named_by_variable(path):
            raise invalid(
                path, "it is read only from /etc/corral, or if $CORRAL_REQUIREMENTS is it"
            )


def _is_linked(path: str, folder: str) -> bool:
    rules = os.path.join(folder, "rules")
    targets = (os.path.realpath(os.path.join(rules, name)) for name in _listed(rules))
    return os.path.realpath(path) in targets


def _is_named_by_variable(path: str) -> bool:
    named = os.environ.get("CORRAL_REQUIREMENTS") or "/etc/corral/requirements.toml"
    return os.path.realpath(named) == os.path.realpath(path)


def unread_rules(folder: str) -> list[str]:
    """A sentence for each entry that may hold rules, and may as well be put aside."""
    found = []
    for name in _listed(folder):
        path = os.path.join(folder, name)
        stem, extensions = _parts(name)
        if not stem or name.endswith((".rules", "~", "#")) or stem.upper() == "README":
            continue
        if os.path.isdir(path):
            if any(inner.endswith(".rules") for inner in _listed(path)):
                found.append(f"{path}: rules in a folder of their own are not read")
        elif extensions <= {*_EXTENSIONS, "py"}:
            found.append(f"{path}: it is not read, as its name does not end in .rules")
    return found


def check_rules_folder(folder: str, names: list[str]) -> None:
    read = {_parts(name)[0] for name in names if name.endswith(".rules")}
    for name in names:
        stem, extensions = _parts(name)
        if not stem or stem in read or name.endswith(("~", "#")):
            continue
        if extensions & _RULES_EXTENSIONS and extensions <= _RULES_EXTENSIONS | _EXTENSIONS:
            raise invalid(os.path.join(folder, name), f"it is not read; name it {stem}.rules")

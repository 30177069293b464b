"""Finds the tables behind a profile's name, following `extends`."""

import glob
import os
from collections.abc import Mapping
from typing import Any

import msgspec

from corral import paths
from corral_daemon.base import userfiles
from corral_daemon.base.errors import Refusal
from corral_daemon.base.ostext import convert
from corral_daemon.policy.profile import ProfileTable

BUILT_IN = ("read-only", "workspace", "danger-full-access")
INLINE = "profile"
_MAX_DEPTH = 16


def invalid(message: str) -> Refusal:
    return Refusal("invalid_profile", message)


def layers(wanted: str | Mapping[str, Any]) -> tuple[str, dict[str, ProfileTable]]:
    """The built-in profile at the bottom, and the tables above it by origin, lowest first."""
    tables: dict[str, ProfileTable] = {}
    origin = INLINE
    if not isinstance(wanted, str):
        try:
            tables[INLINE] = convert(wanted, ProfileTable)
        except msgspec.ValidationError as error:
            raise invalid(f"{INLINE}: {error}") from None
        wanted = tables[INLINE].extends
    while wanted not in BUILT_IN:
        path = _locate(wanted, origin)
        if path in tables:
            raise invalid(f"{origin}: extends: {wanted!r} leads back to itself")
        if len(tables) >= _MAX_DEPTH:
            raise invalid(f"{origin}: extends: more than {_MAX_DEPTH} profiles deep")
        tables[path] = _read(path, wanted, origin)
        origin, wanted = path, tables[path].extends
    ignored = _locate(wanted, origin)
    if os.path.lexists(ignored):
        raise invalid(f"{ignored}: {wanted} is a built-in profile; give this one another name")
    return wanted, dict(reversed(tables.items()))


def _named_folder() -> str:
    return os.path.join(paths.config_folder(), "profiles")


def _locate(name: str, origin: str) -> str:
    if not name or "\0" in name:
        raise invalid(f"{origin}: a profile's name is empty, or holds a NUL (see `extends`)")
    if "/" not in name and not name.endswith(".toml"):
        return os.path.join(_named_folder(), f"{name}.toml")
    # Never from the workspace, where a command could have written it.
    if origin == INLINE and not os.path.isabs(name):
        raise invalid(f"{origin}: a profile's file must be given by its absolute path: {name}")
    return os.path.abspath(os.path.join(os.path.dirname(origin), name))


def _read(path: str, name: str, origin: str) -> ProfileTable:
    try:
        text = userfiles.read_text(path)
        if text is not None:
            return userfiles.parse_toml(path, text, ProfileTable)
    except Refusal as refusal:
        raise invalid(refusal.message) from None
    where = "" if origin == INLINE else f"{origin}: extends: "
    if os.path.basename(path) != f"{name}.toml":
        raise invalid(f"{where}{path} does not exist")
    known = [*BUILT_IN, *sorted(f[:-5] for f in glob.glob("*.toml", root_dir=_named_folder()))]
    raise invalid(f"{where}no profile is named {name!r}; there are {', '.join(known)}")

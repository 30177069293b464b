"""Adds to default.rules what the user has approved for always."""

import fcntl
import os
import stat
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.base.userfiles import invalid
from corral_daemon.policy.rules import files
from corral_daemon.policy.rules.model import Declarations, GrantRule, PrefixRule

_ESCAPES = {'"': '\\"', "\\": "\\\\", "\n": "\\n", "\t": "\\t"}


def save_prefix(prefix: Sequence[str], *, unsandboxed: bool) -> None:
    pattern = tuple(prefix)
    written = _literal(pattern)

    def has(rules: list[PrefixRule]) -> bool:
        return any(rule.pattern == pattern and rule.decision == "allow" for rule in rules)

    def missing(found: Declarations) -> list[str]:
        lines = []
        if not has(found.prefixes):
            lines.append(f'prefix_rule(pattern={written}, decision="allow")')
        if unsandboxed and not has(found.unsandboxed):
            lines.append(f"unsandboxed_rule(pattern={written})")
        return lines

    _append(missing)


def save_grant(workspace: str, profile: str, grant: Mapping[str, Any]) -> None:
    workspace = os.path.normpath(workspace)
    line = (
        f"grant_rule(workspace={_literal(workspace)}, profile={_literal(profile)}, "
        f"grant={_literal(grant)})"
    )
    # As it will read back, with lists for tuples.
    as_read = msgspec.json.decode(msgspec.json.encode(dict(grant), enc_hook=str))
    rule = GrantRule(workspace, profile, as_read)
    _append(lambda found: [] if rule in found.grants else [line])


def _character(character: str) -> str:
    if "\ud800" <= character <= "\udfff":
        raise Refusal("invalid_params", "a rule cannot hold text that is not UTF-8")
    if character in _ESCAPES:
        return _ESCAPES[character]
    return character if character.isprintable() else f"\\U{ord(character):08x}"


def _literal(value: object) -> str:
    """`value` in Starlark, on one line."""
    if isinstance(value, str):
        return '"' + "".join(map(_character, value)) + '"'
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_literal(k)}: {_literal(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_literal, value)) + "]"
    if value is None or isinstance(value, int | float):
        return repr(value)
    raise Refusal("invalid_params", f"a rule cannot hold a value of type {type(value).__name__}")


def _append(missing: Callable[[Declarations], list[str]]) -> None:
    os.makedirs(files.folder(), 0o700, exist_ok=True)
    path = os.path.join(files.folder(), "default.rules")
    target = os.path.realpath(path)
    # The lock is on the folder, because the file itself is replaced.
    parent = os.open(os.path.dirname(target), os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(parent, fcntl.LOCK_EX)
        lines = missing(files.read(path))
        if not lines:
            return
        old, status = _contents(target)
        newline = b"\r\n" if b"\r\n" in old else b"\n"
        new = old if not old or old.endswith(b"\n") else old + newline
        new += b"".join(line.encode() + newline for line in lines)
        if len(new) > limits.CONFIG_BYTES:
            raise invalid(path, f"it would be larger than {limits.CONFIG_BYTES >> 20} MiB")
        if missing(files.parse(path, new.decode("utf-8-sig", "replace"))):
            raise invalid(path, "a rule added at its end would have no effect")
        if _contents(target)[0] != old:  # Editors do not take the lock.
            raise invalid(path, "it was edited while the rule was being saved; try again")
        _replace(target, new, status)
        os.fsync(parent)
    finally:
        os.close(parent)


def _contents(path: str) -> tuple[bytes, os.stat_result | None]:
    try:
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode):
                raise invalid(path, "it is not a regular file")
            return file.read(), status
    except FileNotFoundError:
        return b"", None


def _replace(path: str, data: bytes, status: os.stat_result | None) -> None:
    descriptor, temporary = tempfile.mkstemp(prefix=".rules-", dir=os.path.dirname(path))
    try:
        with open(descriptor, "wb") as file:
            if status:
                with suppress(PermissionError):
                    os.fchown(descriptor, status.st_uid, status.st_gid)
                os.fchmod(descriptor, stat.S_IMODE(status.st_mode))
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        os.rename(temporary, path)
    except BaseException:
        os.unlink(temporary)
        raise

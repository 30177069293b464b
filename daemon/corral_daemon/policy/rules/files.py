"""Loads rules files, and adds to default.rules what the user has approved for always.

That file is the user's too, and may be open in an editor or linked from elsewhere. So a rule is
appended to its text, the result is evaluated as a check, and only then is the file replaced.
"""

import fcntl
import os
import signal
import stat
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import msgspec

from corral import paths
from corral_daemon.base import limits, misnamed
from corral_daemon.base.config import Parsed, invalid, odd_on_line
from corral_daemon.base.errors import Refusal
from corral_daemon.policy.rules.declarations import (
    FUNCTIONS,
    Declarations,
    GrantRule,
    PrefixRule,
    StarlarkCall,
    declare,
)
from corral_daemon.policy.rules.ruleset import RuleSet

_WALL_SECONDS = 20
_EVALUATOR = os.path.join(os.path.dirname(__file__), "evaluate.py")

_ESCAPES = {'"': '\\"', "\\": "\\\\", "\n": "\\n", "\t": "\\t"}


class _Outcome(msgspec.Struct):
    calls: list[StarlarkCall] = []
    error: str | None = None
    line: int = 1


def folder() -> str:
    return os.path.join(paths.config_folder(), "rules")


def _run_evaluator(path: str, text: str) -> subprocess.CompletedProcess[bytes]:
    bounds = str(limits.RULES_CPU_SECONDS), str(limits.RULES_MEMORY_BYTES)
    argv = [sys.executable, "-P", _EVALUATOR, *bounds, *FUNCTIONS]
    try:
        return subprocess.run(argv, input=text.encode(), capture_output=True, timeout=_WALL_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise invalid(path, f"it could not be evaluated: {error}") from None


def _parse(path: str, text: str) -> Declarations | Refusal:
    """A fault in the text is returned, and so remembered: an endless loop is run only once."""
    if not text:
        return Declarations()
    ended = _run_evaluator(path, text)
    if ended.returncode == -signal.SIGXCPU:
        return invalid(path, f"it takes more than {limits.RULES_CPU_SECONDS} seconds to evaluate")
    if ended.returncode in (-signal.SIGSEGV, -signal.SIGABRT):
        return invalid(path, "it is nested too deeply, or needs too much memory")
    if ended.returncode:
        detail = ended.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise invalid(path, f"it could not be evaluated: {detail or ended.returncode}")
    try:
        outcome = msgspec.json.decode(ended.stdout, type=_Outcome)
        if outcome.error is not None:
            problem = outcome.error + odd_on_line(text, outcome.line)
            return invalid(f"{path}:{outcome.line}", problem)
        return declare(path, outcome.calls)
    except (msgspec.DecodeError, RecursionError) as error:
        return invalid(path, error)
    except Refusal as refusal:
        return refusal


def _checked(parsed: Declarations | Refusal) -> Declarations:
    if isinstance(parsed, Refusal):
        raise Refusal(parsed.code, parsed.message)
    return parsed


def parse(path: str, text: str) -> Declarations:
    return _checked(_parse(path, text))


_files = Parsed(_parse)
_latest: tuple[list[Declarations], tuple[PrefixRule, ...], RuleSet] = [], (), RuleSet()


def read(path: str) -> Declarations:
    return _checked(_files.load(path))


def _names(rules: str) -> list[str]:
    try:
        names = os.listdir(rules)
    except FileNotFoundError:
        if os.path.islink(rules):
            raise invalid(rules, "it is a link to a folder that does not exist") from None
        return []
    except OSError as error:
        raise invalid(rules, error.strerror) from None
    misnamed.check_rules_folder(rules, names)
    # Hidden files are editors' locks and the like.
    names = sorted(name for name in names if name.endswith(".rules") and name[0] != ".")
    if len(names) > limits.RULES_FILES:
        raise invalid(rules, f"it holds more than {limits.RULES_FILES} rules files")
    return names


def load(required: Sequence[PrefixRule] = ()) -> RuleSet:
    """The user's rules and the administrator's. The same object while neither changes."""
    global _latest
    rules = folder()
    files = [read(os.path.join(rules, name)) for name in _names(rules)]
    latest = _latest
    if latest[:2] != (files, tuple(required)):
        ruleset = RuleSet([Declarations(prefixes=list(required)), *files])
        latest = _latest = files, tuple(required), ruleset
    return latest[2]


def load_files(paths: Iterable[str | os.PathLike[str]]) -> RuleSet:
    files = []
    for path in [os.fspath(path) for path in paths]:
        files.append(read(path))
        if not os.path.exists(path):
            raise invalid(path, "there is no such file")
    return RuleSet(files)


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
    os.makedirs(folder(), 0o700, exist_ok=True)
    path = os.path.join(folder(), "default.rules")
    target = os.path.realpath(path)
    # The lock is on the folder, because the file itself is replaced.
    parent = os.open(os.path.dirname(target), os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(parent, fcntl.LOCK_EX)
        lines = missing(read(path))
        if not lines:
            return
        old, status = _contents(target)
        newline = b"\r\n" if b"\r\n" in old else b"\n"
        new = old if not old or old.endswith(b"\n") else old + newline
        new += b"".join(line.encode() + newline for line in lines)
        if len(new) > limits.CONFIG_BYTES:
            raise invalid(path, f"it would be larger than {limits.CONFIG_BYTES >> 20} MiB")
        if missing(parse(path, new.decode("utf-8-sig", "replace"))):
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

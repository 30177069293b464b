"""Loads rules files."""

import os
import signal
import subprocess
import sys
from collections.abc import Iterable, Sequence

import msgspec

from corral import paths
from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.base.userfiles import Parsed, invalid
from corral_daemon.policy.rules.declarations import FUNCTIONS, Call, declare
from corral_daemon.policy.rules.model import Declarations, PrefixRule
from corral_daemon.policy.rules.ruleset import RuleSet

CPU_SECONDS = 2
_WALL_SECONDS = 20
_EVALUATOR = os.path.join(os.path.dirname(__file__), "evaluate.py")


class _Outcome(msgspec.Struct):
    calls: list[Call] = []
    error: str | None = None
    line: int = 1


def folder() -> str:
    return os.path.join(paths.config_folder(), "rules")


def _run_evaluator(path: str, text: str) -> subprocess.CompletedProcess[bytes]:
    argv = [sys.executable, "-P", _EVALUATOR, str(CPU_SECONDS), *FUNCTIONS]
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
        return invalid(path, f"it takes more than {CPU_SECONDS} seconds to evaluate")
    if ended.returncode in (-signal.SIGSEGV, -signal.SIGABRT):
        return invalid(path, "it is nested too deeply, or needs too much memory")
    if ended.returncode:
        detail = ended.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise invalid(path, f"it could not be evaluated: {detail or ended.returncode}")
    try:
        outcome = msgspec.json.decode(ended.stdout, type=_Outcome)
        if outcome.error is not None:
            return invalid(f"{path}:{outcome.line}", outcome.error)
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

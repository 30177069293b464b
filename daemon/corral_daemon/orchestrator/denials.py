"""Finds denials in a failed command's output.

A command can print anything, so a path counts only if the profile really forbids it, and what is
found here can raise a question but never grants anything.
"""

import os
import re
import stat
from collections.abc import Iterator

from corral_daemon.sandbox.survey import Survey
from corral_daemon.sandbox.verdict import Denial, Operation, judge, smallest_grant

_PHRASES = (
    b"ermission denied",
    b"ead-only file system",
    b"peration not permitted",
    b"EACCES",
    b"EROFS",
)
_ERROR = re.compile(
    r"(?i)(?P<read_only>read-only file system|\bEROFS\b)"
    r"|permission denied|operation not permitted|\bEACCES\b"
)
_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_QUOTED = re.compile(r"(?<!\w)['‘`\"]([^'’`\"\n]+)['’`\"]")
_BARE = re.compile(r"(?:(?<=\s)|(?<=://)|^)(?:\.{0,2}/|[\w.-]+/)[^\s:,'\"()]+")
_WRITING = re.compile(
    r"(?i)creat|writ|touch|mkdir|remov|unlink|delet|renam|\bmove|sav(e|ing)|lock|chang|setting"
)
_REPLACING = re.compile(r"(?i)remov|unlink|delet|renam|\bmove|^(rm|mv|rmdir):")
_CHANGE_FOLDER = re.compile(r"(?:\bcd|\s-C)\s+(?:'([^']+)'|\"([^\"$`]+)\"|([^\s;&|$`]+))")
_LOOK_BACK = 3
_MAX_LINES = 64
_MAX_LINE = 4096
MAX_DENIALS = 8


def read_denials(output: bytes, cwd: str, script: str, found: Survey) -> list[Denial]:
    if not any(phrase in output for phrase in _PHRASES):
        return []
    lines = [line[:_MAX_LINE] for line in _ESCAPE.sub("", os.fsdecode(output)).splitlines()]
    moves = ["".join(groups) for groups in _CHANGE_FOLDER.findall(script[:_MAX_LINE])[:4]]
    folders = [*(os.path.join(cwd, move) for move in reversed(moves)), cwd]
    errors = [(i, match) for i, line in enumerate(lines) if (match := _ERROR.search(line))]
    denials: dict[tuple[str, str], Denial] = {}
    for index, error in errors[-_MAX_LINES:]:
        # Some programs name the path a line or two above the reason.
        own = list(_paths(lines[index], error.start()))
        above = [] if own else lines[max(index - _LOOK_BACK, 0) : index]
        named = own or [path for line in reversed(above) for path in _QUOTED.findall(line)]
        evidence = " ".join(line.strip() for line in (*above, lines[index]) if line.strip())
        for name in named[:4]:
            path = _locate(name, folders)
            if denial := path and _denial(path, evidence, bool(error["read_only"]), found):
                denials.setdefault((denial.operation, denial.target), denial)
                break
    return list(denials.values())[:MAX_DENIALS]


def _paths(line: str, error_at: int) -> Iterator[str]:
    """The likeliest first. The first field is the program's own name, if others follow."""
    if quoted := _QUOTED.findall(line):
        yield from reversed(quoted)
        return
    fields = [field.strip() for field in line[:error_at].split(": ") if field.strip()]
    if bare := _BARE.findall(": ".join(fields[1:] or fields) + " " + line[error_at:]):
        if fields and fields[-1].startswith("/") and " " in fields[-1]:
            yield fields[-1]
        yield from reversed(bare)
    elif len(fields) > 1 and not re.match(r"line \d+$", fields[-1]):
        yield fields[-1].rpartition(" ")[2] if fields[-1].startswith("cannot ") else fields[-1]


def _locate(name: str, folders: list[str]) -> str | None:
    if "\0" in name:
        return None
    folder = next((folder for folder in folders if os.path.isdir(folder)), folders[-1])
    return os.path.realpath(os.path.join(folder, name))


def _denial(path: str, evidence: str, read_only: bool, found: Survey) -> Denial | None:
    operation: Operation
    if not read_only and _is_socket(path):
        operation = "connect"
    elif read_only or _WRITING.search(evidence.replace(path, "")):
        operation = "write"
    else:
        operation = "read"
    verdict = judge(found, operation, path)
    if verdict.allowed or not _user_could(operation, path):
        return None
    grant = smallest_grant(found, operation, path, replacing=bool(_REPLACING.search(evidence)))
    return Denial(operation, path, evidence[:500], grant)


def _is_socket(path: str) -> bool:
    try:
        return stat.S_ISSOCK(os.stat(path).st_mode)
    except OSError:
        return False


def _user_could(operation: Operation, path: str) -> bool:
    """If not, it would have failed with no sandbox too, and no grant would help."""
    if operation != "write":
        return os.access(path, os.R_OK)
    if os.access(path, os.W_OK):
        return True
    while not os.path.exists(path := os.path.dirname(path)):
        continue
    return os.access(path, os.W_OK)

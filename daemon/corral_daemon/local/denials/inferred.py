"""Infers denials from a failed command's output.

A mount or Landlock refuses a path and tells nobody but the command, so all that Corral has is a
message such as "touch: cannot touch 'x': Read-only file system". The first half of this module
finds which paths such messages name, and what the program was doing to them.

A command can print anything. So the second half counts a path only if the profile really forbids
it, and what is found here can raise a question but never grants anything.
"""

import os
import re
import stat
from collections.abc import Iterator
from typing import Literal, NamedTuple

from corral_daemon.base.text import within
from corral_daemon.local.denials.busy import busy_denials
from corral_daemon.local.sandbox.paths import ResolvedPaths
from corral_daemon.local.sandbox.verdict import judge, smallest_grant
from corral_daemon.policy.denial import MAX_DENIALS, Denial, Operation
from corral_daemon.policy.rules.reading import Reading

# `replace` removes or renames, and so changes the folder. `open` may be to read or to write.
Act = Literal["open", "write", "replace"]

_PHRASES = (
    b"ermission denied",
    b"ead-only file system",
    b"peration not permitted",
    b"EACCES",
    b"EROFS",
    b"directory, mkdir '",
)
_ERROR = re.compile(
    # Node's recursive mkdir reports ENOENT for a read-only folder.
    r"(?i)(?P<read_only>read-only file system|\bEROFS\b|\bENOENT: [a-z ]+, mkdir(?= '))"
    r"|permission denied|operation not permitted|\bEACCES\b"
)
_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_QUOTED = re.compile(r"""(?<!\w)(?:"([^"]+)"|['‘`]((?:[^'’`]|(?<=\w)'(?=\w))+)['’`])""")
_BARE = re.compile(r"(?:(?<=\s)|(?<=://)|^)(?:\.{0,2}/|[\w.-]+/)[^\s:,'\"()]+")
_WRITING = re.compile(r"(?i)creat|writ|touch|mkdir|sav(e|ing)|\block|chang|setting|output")
# Git's lock is a new file, which it then renames over the config.
_REPLACING = re.compile(
    r"(?i)remov|unlink|delet|renam|\bmove|\brm(dir|tree)\b|os\.replace|^mv:|lock config"
)
# These look at their target before they make it, and the private home stops that already.
_LOOKS_FIRST = re.compile(r"(cp|mv|ln|install): ")
_LOOK_BACK = 3
_MAX_ERRORS = 64
_MAX_LINE = 4096
_MAX_FOLDERS = 8
_HOME = re.compile(r"^(?:~|\$HOME|\$\{HOME\})(?=/|$)")
_TAKES_FOLDER = ("git", "make", "tar", "ninja", "env", "go")  # After -C.


class Complaint(NamedTuple):
    names: list[str]  # As the program spelled them, the likeliest first.
    act: Act
    evidence: str
    folders: list[str]  # Those that make has said it is in, the innermost last.


def _complaints(output: bytes, script: str) -> Iterator[Complaint]:
    if not any(phrase in output for phrase in _PHRASES):
        return
    text = _ESCAPE.sub("", output.decode(errors="surrogateescape"))
    lines = [line[:_MAX_LINE] for line in text.splitlines()]
    entered: list[str] = []
    errors = []
    for index, line in enumerate(lines):
        error = _ERROR.search(line)
        if error:
            errors.append((index, error, entered[-1:]))
        elif ": Entering directory " in line:
            entered += _quoted(line)[:1]
        elif ": Leaving directory " in line:
            del entered[-1:]
    for index, error, folders in errors[-_MAX_ERRORS:]:
        line, above = lines[index], lines[max(index - _LOOK_BACK, 0) : index]
        names, evidence = _names(line, error.start()), line.strip()
        if not names and not line[: error.start()].strip():
            # The reason stands alone, and the path is a line or two above it.
            names = [name for each in reversed(above) for name in _names(each, len(each))]
            evidence = " ".join(each.strip() for each in (*above, line) if each.strip())
        doing = evidence
        if error["read_only"] and "[Errno " in line and above:
            # Python says what it was doing only by quoting the source, if it has a file for it.
            quotes_source = not above[-1].lstrip().startswith('File "')
            doing += " ".join(above[-2:]) if quotes_source else script[:_MAX_LINE]
        if names:
            act = _act(doing, names, bool(error["read_only"]), script)
            yield Complaint(names[:4], act, evidence, folders)


def _quoted(line: str) -> list[str]:
    return [double or single for double, single in _QUOTED.findall(line)]


def _names(line: str, error_at: int) -> list[str]:
    """The first field is the program's own name, if others follow."""
    quoted = _quoted(line)
    if quoted:
        return quoted[::-1]
    fields = [field.strip() for field in line[:error_at].split(": ") if field.strip()]
    last = fields[-1] if fields else ""
    bare = _BARE.findall(": ".join(fields[1:] or fields) + " " + line[error_at:])
    if bare:
        # A path that ends its field may have spaces in it.
        whole = [last[last.index(name) :] for name in bare[:1] if f"{name} " in last]
        return whole + bare[::-1]
    if len(fields) > 1 and not re.fullmatch(r"(line )?\d+", last) and error_at < len(line):
        return [last.rpartition(" ")[2] if last.startswith("cannot ") else last]
    return []


def _act(doing: str, names: list[str], read_only: bool, script: str) -> Act:
    for name in names:  # A word in a file's name says nothing.
        doing = re.sub(rf"(?<!\w){re.escape(name)}(?!\w)", "", doing)
    if _REPLACING.search(doing) or "'' -> ''" in doing.partition("[Errno ")[2]:
        return "replace"
    # A shell reports a redirect by its path alone.
    redirect = rf"""> *["']?[^\s;&|<>]*{re.escape(names[0].rpartition("/")[2])}(?![\w.-])"""
    if read_only or _WRITING.search(doing) or re.search(redirect, script[:_MAX_LINE]):
        return "write"
    return "open"


def read_denials(output: bytes, cwd: str, script: str, paths: ResolvedPaths) -> list[Denial]:
    denials: dict[tuple[str, str], Denial] = {}
    visited: list[str] | None = None
    for complaint in _complaints(output, script):
        visited = _folders(cwd, script) if visited is None else visited
        for denial in _denials(complaint, complaint.folders or visited, paths):
            denials.setdefault((denial.operation, denial.target), denial)
    for denial in busy_denials(output, script, paths):
        denials.setdefault((denial.operation, denial.target), denial)
    return list(denials.values())[:MAX_DENIALS]


def _folders(cwd: str, script: str) -> list[str]:
    """Where a relative path may have been meant, in order. Empty if that cannot be told."""
    folders, at = [cwd], cwd
    for words, _, _ in Reading(script).commands:
        moves = words[0] in ("cd", "pushd")
        if moves:
            named = words[-1] if len(words) > 1 else "~"
        elif words[0] in _TAKES_FOLDER and "-C" in words[:-1]:
            named = words[words.index("-C") + 1]
        else:
            continue
        named = _HOME.sub(lambda _: os.path.expanduser("~"), named)
        if "$" in named or "`" in named or len(folders) > _MAX_FOLDERS:
            return []
        folder = os.path.join(at, named)
        if os.path.isdir(folder):
            folders.append(folder)
            at = folder if moves else at
    return folders


def _denials(complaint: Complaint, folders: list[str], paths: ResolvedPaths) -> Iterator[Denial]:
    for name in complaint.names:
        if "\0" in name:
            continue
        candidates = [name] if os.path.isabs(name) else [os.path.join(at, name) for at in folders]
        # Rather a folder that has the file, or the way to it, than one that has neither.
        candidates.sort(
            key=lambda p: (not os.path.lexists(p), not os.path.isdir(os.path.dirname(p)))
        )
        denial = next(filter(None, (_denial(path, complaint, paths) for path in candidates)), None)
        if denial:
            yield denial
            if complaint.act != "replace":  # A rename changes both of its folders.
                return


def _denial(path: str, complaint: Complaint, paths: ResolvedPaths) -> Denial | None:
    replacing = complaint.act == "replace"
    folder, name = os.path.split(path)
    try:
        # It is the link that would go, unless it only stands for a file in the real home.
        is_mirrored = path in paths.links and os.path.realpath(path) in paths.copies
        if replacing and os.path.islink(path) and not is_mirrored:
            path = os.path.join(os.path.realpath(folder), name)
        else:
            path = os.path.realpath(path)
    except OSError:  # A link in /proc that the user cannot read either.
        return None
    operation: Operation = "read" if complaint.act == "open" else "write"
    if not replacing and _is_socket(path):
        operation = "connect"
    if operation == "read" and _LOOKS_FIRST.match(complaint.evidence) and not os.path.lexists(path):
        operation = "write"
    if judge(paths, operation, path).allowed or not user_could(operation, path, replacing):
        return None
    grant = smallest_grant(paths, operation, path, replacing=replacing)
    return Denial(operation, path, complaint.evidence[:500], grant)


def _is_socket(path: str) -> bool:
    try:
        return stat.S_ISSOCK(os.stat(path).st_mode)
    except OSError:
        return False


def user_could(operation: Operation, path: str, replacing: bool) -> bool:
    """If not, it would have failed with no sandbox too, and no grant would help."""
    if operation == "read":
        return os.access(path, os.R_OK)
    if (os.path.exists(path) and not replacing) or within(path, "/dev"):
        return os.access(path, os.W_OK)
    folder = os.path.dirname(path)
    while not os.path.exists(folder):
        folder = os.path.dirname(folder)
    return os.access(folder, os.W_OK)

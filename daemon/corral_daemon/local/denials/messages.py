"""Finds the error messages in a command's output, and the paths that they name.

Each program words these in its own way, and many do not quote a path. Where words follow one, they
count as part of it only if the file system or the script bears that out.
"""

import os
import re
from itertools import accumulate
from typing import Literal, NamedTuple

from corral_daemon.local.denials.script import Script

# `replace` removes or renames, and so changes the folder. `open` may be to read or to write.
Act = Literal["open", "write", "replace"]

# The only search that a successful command pays for. A pattern that begins with one literal
# character is looked for in a tight loop, and nearly every message has a colon before its reason.
SIGN_OF_FAILURE = re.compile(
    rb":(?:\s{1,8}(?:[Pp]ermission denied|[Rr]ead-only file|[Oo]peration not permitted"
    rb"|[Nn]o such (?:file|process)|[Cc]onnection refused|Device or resource busy|Invalid argument"
    rb"|Network is unreach|File exists|attempt to write|unable to open data"
    rb"|Function not impl|Directory nonexistent|\[Errno |\(\d+\) |E[A-Z]{4,6}:|connect E|kill E"
    rb"|Os \{|could not write index|failed to write commit|No permissions to|Cannot find module)"
    rb"|(?<=Exception:)|(?<=sudo:))"
)
SHORTEST_MESSAGE = 16

# Node's recursive mkdir reports ENOENT for a read-only folder.
_READ_ONLY = r"read-only file system|\bEROFS\b|\bENOENT: [a-z ]+, mkdir(?= ')"
_REFUSED = (
    r"permission denied|operation not permitted|\bEACCES\b|AccessDeniedException|not write?able"
)
_ABSENT = (
    r"no such file|\bENOENT\b|NoSuchFile|not found|does not exist|nonexistent|cannot find"
    r"|can't cd|unable to access"
)
_ERROR = re.compile(rf"(?i)(?P<read_only>{_READ_ONLY})|{_REFUSED}")
_ABSENCE = re.compile(rf"(?i){_ABSENT}")
# A line with none of these is of no interest to any module here. Lower case.
_CLUES = (
    *("denied", "read-only", "not permitted", "eacces", "erofs", "eperm", "einval", "enoent"),
    *("esrch", "ebusy", "busy", "no such", "nosuch", "not found", "not exist", "nonexistent"),
    *("cannot find", "can't cd", "unable to", "refused", "connect", "invalid argument", "sudo: "),
    *("not implemented", "namespace", "sandbox", "bad owner", "open display", "to write"),
    *("not writ", "unreach", "file exists", "readonly", "failure writing"),
    *("cross-device", "interrupted system", "eintr", "raw socket"),
)
# These give neither the path nor the reason. Each comes with how a script would spell that path.
_VAGUE: tuple[tuple[str, str, Act], ...] = (
    # SQLite makes a journal beside the database, and so needs the folder.
    (
        r"unable to open database|attempt to write a readonly database",
        r"""(?<![^\s'"(=:])([^\s'"(=:]{1,256}\.(?:db|sqlite3?))\b""",
        "replace",
    ),
    (r"^curl: \(23\)", r""" (?:-[a-zA-Z]{0,8}o|--output) ['"]?([^\s'";|&]+)""", "write"),
)
_REPLACED_FOLDER = re.compile(r"/(tmp|dev|proc)/")

_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_QUOTED = re.compile(r"""(?<!\w)(?:"([^"]+)"|['‘`]((?:[^'‘’`]|(?<=\w)'(?=\w))+)['’`])""")
_BARE = re.compile(r"""(?:(?<![^\s"'=(\[<])|(?<=://)(?=/))(?:\.{0,2}/|[\w.-]+/)[^\s:,'"()]+""")
_END_OF_FIELD = re.compile(r": | \(|, |$")
_PUNCTUATION = re.compile(r"(?<=\w)[.;!\]>}]+$")
_PROSE = re.compile(r"(?i) (is|was|for|to|in|as|with|and|not|failed|could|cannot|->)(?= |$)")
_WRITING = re.compile(r"(?i)creat|writ|touch|mkdir|sav(e|ing)|\block|chang|setting|output")
# Git's lock is a new file, which it then renames over the config.
_REPLACING = re.compile(
    r"(?i)remov|unlink|delet|renam|\bmove|\brm(dir|tree)\b|os\.replace|^mv:|lock config"
)
_LOOK_BACK = 3
_MAX_MESSAGES = 64
_MAX_LINE = 2048
_MAX_CHARACTERS = 24 << 10  # Of all messages. The daemon's loop waits while they are taken apart.
_MAX_WORDS = 8  # In a path that is not quoted.


class Message(NamedTuple):
    line: str
    above: list[str]
    below: str
    folders: list[str]  # The one that make has said it is in, if any.


class Complaint(NamedTuple):
    """A message about a path."""

    names: list[str]  # As the program spelled them, the likeliest first.
    act: Act
    cause: Literal["refused", "read-only", "absent"]
    evidence: str
    folders: list[str]


def error_messages(text: str, script: Script, *, failed: bool) -> list[Message]:
    lower = text.lower()
    clues = [clue for clue in _CLUES if clue in lower]
    if not clues:
        return []
    has_clue = re.compile("|".join(clues)).search
    lines = [line[:_MAX_LINE] for line in _ESCAPE.sub("", text).splitlines()]
    entered: list[str] = []
    found = []
    for index, line in enumerate(lines):
        if ": Entering directory " in line:
            entered += _quoted(line)[:1]
        elif ": Leaving directory " in line:
            del entered[-1:]
        elif has_clue(line.lower()) and (failed or not line.startswith("warning: ")):
            found.append((index, entered[-1:]))
    # The first error is often the cause of a flood of others, and a refusal says the most.
    if len(found) > _MAX_MESSAGES:
        half = _MAX_MESSAGES // 2
        middle = [each for each in found[half:-half][:1024] if _ERROR.search(lines[each[0]])]
        found = [*found[:half], *middle[-half:], *found[-half:]]
    messages = [
        Message(
            lines[at], lines[max(at - _LOOK_BACK, 0) : at], "".join(lines[at + 1 : at + 2]), cwd
        )
        for at, cwd in found
    ]
    return [
        each for each in _shortest(messages) if not script.only_quotes(each.line, failed=failed)
    ]


def _shortest(messages: list[Message]) -> list[Message]:
    """As many as fit, in their order. A long line is more often data than an error."""
    sizes = [len(each.line) + sum(map(len, each.above)) // 2 for each in messages]
    by_size = sorted(range(len(messages)), key=sizes.__getitem__)
    totals = accumulate(sizes[index] for index in by_size)
    kept = (index for index, total in zip(by_size, totals, strict=True) if total <= _MAX_CHARACTERS)
    return [messages[index] for index in sorted(kept)]


def complaint_in(message: Message, script: Script) -> Complaint | None:
    line, above, below, folders = message
    error = _ERROR.search(line)
    read_only = bool(error and error["read_only"])
    absence = None if error else _ABSENCE.search(line)
    reason = error or absence
    if not reason:
        return _vague_complaint(message, script)
    names, evidence = _names(line, reason.start(), script.text), line.strip()
    if not names and not line[: reason.start()].strip():
        # The reason stands alone, and the path is a line or two above it.
        names = [name for each in reversed(above) for name in _names(each, len(each), script.text)]
        evidence = " ".join(each.strip() for each in (*above, line) if each.strip())
    if absence and not _REPLACED_FOLDER.search(evidence):
        return None
    doing = evidence
    if read_only and "[Errno " in line and above:
        # Python says what it was doing only by quoting the source, if it has a file for it.
        quotes_source = not above[-1].lstrip().startswith('File "')
        doing += " ".join(above[-2:]) if quotes_source else script.text
    elif below.lstrip().startswith("at java."):
        doing += below
    act = _act(doing, names, read_only, script.text) if names else "open"
    cause: Literal["refused", "read-only"] = "read-only" if read_only else "refused"
    return Complaint(names[:4], act, "absent" if absence else cause, evidence[:500], folders)


def _vague_complaint(message: Message, script: Script) -> Complaint | None:
    for symptom, spelling, act in _VAGUE:
        if re.search(symptom, message.line):
            names = re.findall(spelling, " ".join((*message.above, message.line, script.text)))
            names = [script.expanded(name) for name in names[:4]]
            return Complaint(names, act, "refused", message.line.strip()[:500], message.folders)
    return None


def _quoted(line: str) -> list[str]:
    return [double or single for double, single in _QUOTED.findall(line)]


def _names(line: str, error_at: int, script: str) -> list[str]:
    # A URL is no path, and nor is a whole sentence in quotes.
    quoted = [
        text
        for text in reversed(_quoted(line))
        if not ("://" in text or _ERROR.search(text) or (" /" in text and text[0] != "/"))
    ]
    if any("/" in text for text in quoted):
        return quoted
    # The first field is the program's own name, if others follow.
    fields = [field.strip() for field in line[:error_at].split(": ") if field.strip(" (")]
    bare = bare_paths(line, script, line.index(": ") if len(fields) > 1 else 0)
    if bare or quoted:
        return bare[::-1] + quoted
    if len(fields) < 2 or error_at == len(line):
        return []
    last = fields[-1].removesuffix(" (")
    if re.fullmatch(r"(line )?\d+|\[Errno \d+\]", last):
        return []
    if " " not in last or last in script:
        return [last]
    word = last.rpartition(" ")[2]
    return [word] if "." in word or word in script.split() or f">{word}" in script else []


def bare_paths(line: str, script: str, start: int = 0) -> list[str]:
    paths: list[str] = []
    while len(paths) < _MAX_WORDS and (found := _BARE.search(line, start)):
        path = _with_its_spaces(line, found, script)
        start = found.start() + len(path)
        if not re.match(r":\d", line[start : start + 2]):  # That is a place in a source file.
            paths.append(path if os.path.lexists(path) else _PUNCTUATION.sub("", path))
    return paths


def _with_its_spaces(line: str, found: re.Match[str], script: str) -> str:
    end = _END_OF_FIELD.search(line, found.end())
    field = line[found.start() : end.start() if end else None]
    if not field.startswith(f"{found[0]} "):
        return found[0]
    words = field.split(" ")[:_MAX_WORDS]
    is_whole_field = line[: found.start()].endswith(": ") or "." in words[-1][:-1]
    if is_whole_field and " /" not in field and not _PROSE.search(field):
        return field
    for count in range(len(words), 1, -1):
        path = " ".join(words[:count])
        in_folder = "/" in words[count - 1][1:] and os.path.isdir(os.path.dirname(path))
        if in_folder or os.path.lexists(path) or f'{path}"' in script or f"{path}'" in script:
            return path
    return found[0]


def is_about_writing(message: Message, path: str, script: Script) -> bool:
    return _act(message.line, [path], False, script.text) == "write"


def _act(doing: str, names: list[str], read_only: bool, script: str) -> Act:
    for name in names[:4]:  # A word in a file's name says nothing.
        doing = re.sub(rf"(?<!\w){re.escape(name)}(?!\w)", "", doing)
    if _REPLACING.search(doing) or "'' -> ''" in doing.partition("[Errno ")[2]:
        return "replace"
    # A shell reports a redirect by its path alone.
    redirect = rf"""> *["']?[^\s;&|<>]*{re.escape(names[0].rpartition("/")[2])}(?![\w.-])"""
    if read_only or _WRITING.search(doing) or re.search(redirect, script):
        return "write"
    return "open"

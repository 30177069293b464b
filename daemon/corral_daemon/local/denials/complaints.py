"""Reads programs' error messages: which paths they name, and what they were doing to them."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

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
_LOOK_BACK = 3
_MAX_ERRORS = 64
_MAX_LINE = 4096


class Complaint(NamedTuple):
    names: list[str]  # As the program spelled them, the likeliest first.
    act: Act
    evidence: str
    folders: list[str]  # Those that make has said it is in, the innermost last.


def complaints(output: bytes, script: str) -> Iterator[Complaint]:
    if not any(phrase in output for phrase in _PHRASES):
        return
    text = _ESCAPE.sub("", output.decode(errors="surrogateescape"))
    lines = [line[:_MAX_LINE] for line in text.splitlines()]
    entered: list[str] = []
    errors = []
    for index, line in enumerate(lines):
        if error := _ERROR.search(line):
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
    if quoted := _quoted(line):
        return quoted[::-1]
    fields = [field.strip() for field in line[:error_at].split(": ") if field.strip()]
    last = fields[-1] if fields else ""
    if bare := _BARE.findall(": ".join(fields[1:] or fields) + " " + line[error_at:]):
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

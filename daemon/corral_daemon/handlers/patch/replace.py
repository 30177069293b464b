"""Replaces exact text in a file's bytes, for the tool Edit.

A model reads and writes every line ending as LF, so its text would never match a CRLF file. The
search therefore runs on a copy with LF only, and each hit is mapped back to the real bytes.
"""

from bisect import bisect_left
from codecs import BOM_UTF8
from itertools import accumulate

from corral_daemon.handlers.patch.edit import encoded, refuse_wide, where_nearest
from corral_daemon.handlers.patch.language import PatchError
from corral_daemon.handlers.patch.pacing import Pause

_LISTED_LINES = 10


def replace_text(old: str, new: str, every: bool, data: bytes, name: str, pause: Pause) -> bytes:
    """`name` is for messages. Raises PatchError, and nothing else."""
    refuse_wide(data, name)
    sought, replacement = encoded(old), encoded(new)
    if not sought:
        if data.removeprefix(BOM_UTF8):
            raise PatchError(f"old_string is empty, but {name} exists. Use Write to replace it")
        return data + replacement
    if b"\r" in data and b"\n" not in data and "\r" not in old + new:  # Its lines end in CR alone.
        edited = replace_text(old, new, every, data.replace(b"\r", b"\n"), name, pause)
        return edited.replace(b"\n", b"\r")
    # Whoever writes a CR means the bytes as they are.
    lines = [data] if "\r" in old else data.split(b"\r\n")
    plain = b"\n".join(lines)
    # Where `plain` has each LF that stands for a CRLF.
    shortened = [end - 1 for end in accumulate(len(line) + 1 for line in lines[:-1])]

    first = plain.find(sought)
    if first < 0:
        hint = where_nearest(data, sought.splitlines(), pause)
        raise PatchError(f"String to replace not found in {name}. It must match exactly.\n\n{hint}")
    if not every and plain.find(sought, first + 1) >= 0:
        raise PatchError(_ambiguous(plain, sought, name))

    with_crlf = replacement if "\r" in new else replacement.replace(b"\n", b"\r\n")
    pieces: list[bytes] = []
    start, copied, line_end = first, 0, -1
    while start >= 0:
        pause()
        end = start + len(sought)
        real_start, real_end = (at + bisect_left(shortened, at) for at in (start, end))
        if line_end < real_start:  # New lines end as the one that they begin in does.
            line_end = data.find(b"\n", real_start)
            line_end = len(data) if line_end < 0 else line_end
        ending = line_end if line_end < len(data) else len(data) - len(lines[-1]) - 1
        is_crlf = bool(shortened) and data.endswith(b"\r", 0, ending)
        pieces += (data[copied:real_start], with_crlf if is_crlf else replacement)
        start, copied = plain.find(sought, end), real_end
    return b"".join([*pieces, data[copied:]])


def _ambiguous(text: bytes, sought: bytes, name: str) -> str:
    numbers: list[int] = []
    at = text.find(sought)
    while at >= 0 and len(numbers) < _LISTED_LINES:
        numbers.append(text.count(b"\n", 0, at) + 1)
        at = text.find(sought, at + 1)
    return (
        f"Found {max(text.count(sought), len(numbers))} matches of the string to replace in "
        f"{name}, at lines {', '.join(map(str, numbers))}{' and later' if at >= 0 else ''}. "
        "Give more of the text around the one that you mean, or set replace_all to true"
    )

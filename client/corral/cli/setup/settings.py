"""Changes another program's settings, so that the change can be taken back.

A backup alone would not do, as the user and the agent go on editing the file. So a file that is
still as it was left gets its old bytes back, and any other loses only Corral's entries. The old
text tells which of those entries the user had already.
"""

import difflib
import hashlib
import json
import os
import re
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import tomlkit

from ... import paths
from ...errors import CorralError

_BOM = "\ufeff"


class Settings(NamedTuple):
    path: str
    add: Callable[[Any, list[str]], None]  # Takes the document, and the server's command.
    remove: Callable[[Any, Any], None]  # Takes the document, and what it was before `add`.
    names_corral: bool = True  # If not, only the record tells its entries from the user's own.


class Record:
    """Each file's text before the change, and a digest of it afterwards."""

    def __init__(self) -> None:
        self._path = os.path.join(paths.state_folder(), "setup.json")
        self.files: dict[str, dict[str, str | None]] = parse(self._path, read(self._path))

    def save(self) -> None:
        os.makedirs(paths.state_folder(), 0o700, exist_ok=True)
        _write(self._path, json.dumps(self.files) if self.files else None)


class Change:
    """With no `argv`, it takes the earlier change back."""

    def __init__(self, settings: Settings, record: Record, argv: list[str] | None) -> None:
        self._path, self._record, self._adds = settings.path, record, argv is not None
        self.old = read(self._path)
        kept = record.files.get(self._path, {})
        if kept.get("after") == _digest(self.old):
            self._without = kept["before"]
        elif kept or (settings.names_corral and not self._adds):
            before = parse(self._path, kept.get("before"))
            self._without = self._edited(self.old, lambda found: settings.remove(found, before))
        else:
            self._without = self.old
        self.new = self._without
        if argv:
            self.new = self._edited(self._without, lambda found: settings.add(found, argv))
            if parse(self._path, self.new) == parse(self._path, self.old):
                self.new = self.old

    def _edited(self, text: str | None, edit: Callable[[Any], None]) -> str | None:
        document = parse(self._path, text)
        try:
            edit(document)
        except (AttributeError, TypeError, ValueError) as error:
            message = f"{self._path} has a setting of an unexpected type ({error})"
            raise CorralError("invalid_config", f"{message}. Nothing was changed") from None
        if document == parse(self._path, text):
            return text
        return _dump(self._path, document, text or "")

    def require_writable(self) -> None:
        """A manager of dotfiles may have made it a link into a read-only store."""
        folder = os.path.dirname(os.path.realpath(self._path))
        if self.new != self.old and os.path.isdir(folder) and not os.access(folder, os.W_OK):
            raise CorralError(
                "invalid_config",
                f"{self._path} is in {folder}, which is read-only. Nothing was changed. "
                "--print shows what to change by hand",
            )

    def save(self) -> None:
        if read(self._path) != self.old:
            raise CorralError("invalid_config", f"{self._path} has just changed. Try again")
        if self._adds:
            self._record.files[self._path] = {"before": self._without, "after": _digest(self.new)}
            self._record.save()
        if self.new != self.old:
            _write(self._path, self.new)
        if not self._adds and self._path in self._record.files:
            del self._record.files[self._path]
            self._record.save()

    def diff(self) -> Iterator[str]:
        """A neighbouring line may hold a key, so none is shown, even if it gained a comma."""

        path = self._path
        old, new = (
            _dump(path, parse(path, text), "").splitlines() if text else []
            for text in (self.old, self.new)
        )
        bare_old, bare_new = ([line.removesuffix(",") for line in lines] for lines in (old, new))
        if bare_old != bare_new:
            yield f"{path}:"
        for kind, *at in difflib.SequenceMatcher(None, bare_old, bare_new).get_opcodes():
            if kind != "equal":
                yield from (f"-{line}" for line in old[at[0] : at[1]])
                yield from (f"+{line}" for line in new[at[2] : at[3]])


def restore(table: Any, before: Any, key: str) -> None:
    if key in before:
        table[key] = before[key]
    else:
        table.pop(key, None)


def drop_if_empty(table: Any, before: Any, key: str) -> None:
    if key in table and not table[key] and key not in before:
        del table[key]


def read(path: str) -> str | None:
    try:
        with open(path, encoding="utf-8", newline="") as file:
            return file.read()
    except FileNotFoundError:
        return None
    except UnicodeDecodeError:
        raise CorralError("invalid_config", f"{path} is not UTF-8. Nothing was changed") from None


def parse(path: str, text: str | None) -> Any:
    text = (text or "").removeprefix(_BOM).replace("\r\n", "\n")
    try:
        if path.endswith(".toml"):
            # tomlkit would add a table to the end of a last line that has no newline.
            return tomlkit.parse(text.removesuffix("\n") + "\n" if text else "")
        document = json.loads(text.strip() or "{}")
        if not isinstance(document, dict):
            raise ValueError("it does not hold an object")
    except (ValueError, tomlkit.exceptions.TOMLKitError) as error:
        raise CorralError("invalid_config", f"{path}: {error}. Nothing was changed") from None
    return document


def _dump(path: str, document: Any, like: str) -> str:
    if path.endswith(".toml"):
        text = tomlkit.dumps(document)
    else:
        indent = re.search(r"^[ \t]+", like, re.M)
        text = json.dumps(document, indent=indent[0] if indent else 2, ensure_ascii=False) + "\n"
        text = text.encode(errors="backslashreplace").decode()  # Half of a surrogate pair.
    text = text.replace("\n", "\r\n") if "\r\n" in like else text
    return _BOM + text if like.startswith(_BOM) else text


def _digest(text: str | None) -> str:
    return hashlib.sha256((text or "").encode()).hexdigest()


def _write(path: str, text: str | None) -> None:
    """All or nothing. A link, as into a folder of dotfiles, stays a link."""
    path = os.path.realpath(path)
    if text is None:
        with suppress(FileNotFoundError):
            os.unlink(path)
        return
    os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
    descriptor, temporary = tempfile.mkstemp(prefix=".corral-", dir=os.path.dirname(path))
    try:
        with open(descriptor, "wb") as file:
            with suppress(FileNotFoundError):
                os.fchmod(descriptor, stat.S_IMODE(os.stat(path).st_mode))
            file.write(text.encode())
            file.flush()
            os.fsync(descriptor)
        os.replace(temporary, path)
    except OSError as error:
        os.unlink(temporary)
        raise OSError(error.errno, error.strerror, path) from None

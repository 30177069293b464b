"""What is kept out of a record: secret values, and whatever makes it too long."""

import re
from collections.abc import Mapping
from hashlib import sha256
from typing import Any

import msgspec

from corral_daemon.base.text import all_visible

Record = dict[str, Any]

ENCODER = msgspec.json.Encoder(enc_hook=str)
# These say what a record is and whose. Other limits bound them.
_HEAD = frozenset(("v", "time", "type", "session", "call_id", "rights"))
_SHORTEST_SECRET = 6  # A value such as `1` or `true` is in many a record by chance.
_SHORTEST_TEXT = 160  # Has room for the mark of a cut.
_SPECIAL_IN_DOUBLE_QUOTES = re.compile(r'[$`"\\]')


class Secrets:
    """Values that must not be written. Each is replaced by the name that it goes by."""

    def __init__(self) -> None:
        self.encoded: tuple[bytes, ...] = ()  # To search a whole write for, before any record.
        self._names: dict[str, str] = {}  # By value, longest first: one may hold another.

    def add(self, names: Mapping[str, str]) -> None:
        """`names` is by value."""
        new = {value: name for value, name in names.items() if len(value) >= _SHORTEST_SECRET}
        if new.keys() <= self._names.keys():
            return
        new = {quoted: name for value, name in new.items() for quoted in _in_scripts(value)}
        known = new | self._names
        self._names = {value: known[value] for value in sorted(known, key=len, reverse=True)}
        # A record with bytes that are not UTF-8 is searched in any case.
        self.encoded = tuple(
            ENCODER.encode(v.encode(errors="ignore").decode())[1:-1] for v in known
        )

    def hide(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self.hide(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.hide(item) for item in value]
        if isinstance(value, str):
            for secret, name in self._names.items():
                if secret in value:
                    value = value.replace(secret, f"[secret {name}]")
        return value


def _in_scripts(value: str) -> set[str]:
    """The value, and how a script would have it between either kind of quotes."""
    single = (value.replace("'", quote) for quote in ("'\\''", "'\"'\"'"))
    return {value, *single, _SPECIAL_IN_DOUBLE_QUOTES.sub(r"\\\g<0>", value)}


def line(record: Record, secrets: Secrets, room: int) -> bytes:
    """A record that may hold a secret or a byte that is not UTF-8, or be longer than `room`."""
    try:
        data = ENCODER.encode(record)
    except UnicodeEncodeError:
        record = all_visible(_hidden(record, secrets))
        data = ENCODER.encode(record)
    else:
        if any(map(data.__contains__, secrets.encoded)):
            record = _hidden(record, secrets)
            data = ENCODER.encode(record)
    if len(data) > room:
        data = ENCODER.encode(_cut(record, room))
    return data + b"\n"


def _hidden(record: Record, secrets: Secrets) -> Record:
    kept = _HEAD - {"call_id"}
    return {key: value if key in kept else secrets.hide(value) for key, value in record.items()}


def _cut(record: Record, room: int) -> Record:
    """The longest fields are shortened, and keep their types. `cut` has the hash of each."""
    encoded = {key: ENCODER.encode(value) for key, value in record.items() if key not in _HEAD}
    shorter: Record = record | {"cut": {}}
    for key in sorted(encoded, key=lambda key: -len(encoded[key])):
        whole = encoded[key]
        shorter["cut"][key] = {"bytes": len(whole), "sha256": sha256(whole).hexdigest()}
        # At most half, which leaves room for a second long field.
        shorter[key] = _shortened(record[key], room // (1 + len(shorter["cut"])) ** 2 * 2)
        if len(ENCODER.encode(shorter)) <= room:
            break
    return shorter


def _shortened(value: Any, room: int) -> Any:
    """About `room` bytes of it."""
    if len(ENCODER.encode(value)) <= max(room, _SHORTEST_TEXT):
        return value
    if isinstance(value, str):
        return _shortened_text(value, room)
    if not isinstance(value, dict | list | tuple):
        return _shortened_text(str(value), room)
    kept = {}
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if room <= 0:
            break
        # One long item leaves room for those after it.
        kept[key] = _shortened(item, room * 3 // 4)
        room -= len(ENCODER.encode(kept[key])) + 1 + (len(key) + 3 if isinstance(key, str) else 0)
    return kept if isinstance(value, dict) else list(kept.values())


def _shortened_text(text: str, room: int) -> str:
    """Its start and its end, as padding at either must not hide the rest."""
    whole = text.encode()
    mark = f"[cut from {len(whole)} bytes with sha256 {sha256(whole).hexdigest()}]"
    half = max(room - len(mark), 0) // 2
    while half and len(ENCODER.encode(text[:half] + text[-half:])) > room:
        half //= 2  # A character can take six bytes.
    return text[:half] + mark + text[len(text) - half :]

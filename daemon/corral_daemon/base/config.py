"""Reads the files that users write, and config.toml among them."""

import json
import os
import re
import stat
import tomllib
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import msgspec
import trio

from corral import paths
from corral_daemon.base import limits, spelling
from corral_daemon.base.errors import Refusal
from corral_daemon.base.settings import Table
from corral_daemon.base.text import convert

T = TypeVar("T")

_UNKNOWN = re.compile(r"unknown field `(.*?)`|Invalid enum value '(.*?)'", re.S)
# Words that other programs use for one of ours.
_SYNONYMS = dict.fromkeys(("deny", "block", "reject"), "forbidden") | {"ask": "prompt"}

# Sessions that open together need the same files, which only the first of them has to parse.
_ONE_AT_A_TIME = trio.CapacityLimiter(1)


async def in_thread(load: Callable[..., T], *arguments: object) -> T:
    """For loading the user's files, which can take seconds. Other clients must not wait for it."""
    return await trio.to_thread.run_sync(load, *arguments, limiter=_ONE_AT_A_TIME)


def invalid(path: str, problem: object) -> Refusal:
    return Refusal("invalid_config", f"{path}: {problem}")


def _open_at_once(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK)


def read_text(path: str) -> str | None:
    """None only if there is no such file: one that cannot be read must not count as empty."""
    try:
        with open(path, encoding="utf-8-sig", opener=_open_at_once) as file:
            if stat.S_ISFIFO(os.fstat(file.fileno()).st_mode):
                raise invalid(path, "it is a pipe, not a file")
            text = file.read(limits.CONFIG_BYTES + 1)
    except FileNotFoundError:
        if os.path.islink(path):
            raise invalid(path, "it is a link to a file that does not exist") from None
        return None
    except UnicodeDecodeError as error:
        raise invalid(path, f"it is not UTF-8 ({error.reason}); save it as UTF-8") from None
    except OSError as error:
        raise invalid(path, error.strerror) from None
    if len(text) > limits.CONFIG_BYTES:
        raise invalid(path, f"it is larger than {limits.CONFIG_BYTES >> 20} MiB")
    return text


def check(path: str, value: Any, kind: type[T]) -> T:
    try:
        return convert(value, kind)
    except msgspec.ValidationError as error:
        raise invalid(path, with_hint(error, kind)) from None


def with_hint(error: Exception, kind: type) -> str:
    """Adds the right spelling to a complaint about a key or a value of `kind`."""
    unknown = _UNKNOWN.search(str(error))
    if not unknown:
        return str(error)
    import msgspec.inspect

    written = unknown[1] or unknown[2] or ""
    known = set(_words_of(msgspec.inspect.type_info(kind), keys=unknown[1] is not None))
    near = spelling.closest(_SYNONYMS.get(written.lower(), written), known - {written})
    odd = spelling.odd_character(written)
    hints = (odd and f"It holds {odd}", near and f"Did you mean `{near}`?")
    return ". ".join(filter(None, (str(error), *hints)))


def _words_of(info: object, *, keys: bool) -> Iterator[str]:
    """All the keys, or else all the fixed values, at any depth of a type."""
    if not keys:
        yield from map(str, getattr(info, "values", ()))
    inner = [*getattr(info, "types", ())]
    inner += [getattr(info, name) for name in ("item_type", "value_type") if hasattr(info, name)]
    for field in getattr(info, "fields", ()):
        inner.append(field.type)
        if keys:
            yield field.encode_name
    for part in inner:
        yield from _words_of(part, keys=keys)


def odd_on_line(text: str, number: int) -> str:
    """To follow a syntax error, whose cause may look just like what is expected."""
    odd = spelling.odd_character("".join(text.split("\n")[number - 1 : number]))
    return f". Line {number} holds {odd}" if odd else ""


def parse_toml(path: str, text: str, kind: type[T]) -> T:
    try:
        return check(path, tomllib.loads(text), kind)
    except (ValueError, RecursionError) as error:
        line = re.search(r"at line (\d+)", str(error))
        raise invalid(path, f"{error}{odd_on_line(text, int(line[1])) if line else ''}") from None


def parse_json(path: str, text: str) -> Any:
    try:
        return json.loads(text.rstrip() or "{}", object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise invalid(path, f"{place}: {_json_mistake(error)}") from None
    except (ValueError, RecursionError) as error:
        raise invalid(path, error) from None


def _json_mistake(error: json.JSONDecodeError) -> str:
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if rest.startswith(("//", "/*", "#")):
        return "JSON allows no comments"
    # Python points at the comma or at the bracket, depending on its version.
    if re.match(r",\s*[]}]", rest if rest.startswith(",") else before[-1:] + rest):
        return "JSON allows no trailing comma"
    if rest.startswith("'"):
        return "JSON's strings take double quotes"
    odd = spelling.odd_character(rest[:1])
    return f"JSON does not allow {odd} there" if odd else error.msg.removesuffix(" at")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r} appears twice, and the first would be lost")
        found[key] = value
    return found


class Parsed(Generic[T]):
    """Reads a file each time, and parses it again only if its text has changed."""

    def __init__(self, parse: Callable[[str, str], T]) -> None:
        self._parse = parse
        self._known: dict[str, tuple[str, T]] = {}

    def load(self, path: str) -> T:
        """A file that does not exist reads as empty."""
        text = read_text(path) or ""
        if path not in self._known or self._known[path][0] != text:
            self._known[path] = text, self._parse(path, text)
            if len(self._known) > limits.RULES_FILES:  # Some have been deleted.
                self._known = {path: self._known[path]}
        return self._known[path][1]


class NetworkConfig(Table, frozen=True):
    hosts: dict[str, str | list[str]] = {}


class Config(Table, frozen=True):
    """config.toml. Each section's own module checks its entries."""

    network: NetworkConfig = NetworkConfig()
    mcp_servers: dict[str, Any] = {}
    extensions: dict[str, dict[str, Any]] = {}


_file = Parsed(lambda path, text: parse_toml(path, text, Config))


def path() -> str:
    return os.path.join(paths.config_folder(), "config.toml")


def load() -> Config:
    """The same object for as long as the file is unchanged."""
    return _file.load(path())

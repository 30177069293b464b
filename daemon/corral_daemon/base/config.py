"""Reads the files that users write, and config.toml among them."""

import os
import stat
import tomllib
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import msgspec
import trio

from corral import paths
from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.base.settings import Table
from corral_daemon.base.text import convert

T = TypeVar("T")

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
        raise invalid(path, error) from None


def parse_toml(path: str, text: str, kind: type[T]) -> T:
    try:
        return check(path, tomllib.loads(text), kind)
    except (ValueError, RecursionError) as error:
        raise invalid(path, error) from None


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

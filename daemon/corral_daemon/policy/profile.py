"""What a sandbox allows: a profile, as people write it and as it stands once resolved."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from corral_daemon.base import spelling
from corral_daemon.base.settings import Table
from corral_daemon.base.text import OsText, within
from corral_daemon.policy.credentials import Credential, CredentialTable
from corral_daemon.policy.hosts import HostRule
from corral_daemon.policy.limits import Limit, LimitsTable
from corral_daemon.policy.patterns import Pattern
from corral_daemon.policy.protected import Found

WORKSPACE = "the workspace"
EVERYTHING = "everything outside the home is readable by default"

# A `GrantTable` as plain data, as it is shown, logged and saved.
Grant = dict[str, Any]

# A name with wildcards. `$NAME`, `A=1`, `A, B` and regular expressions are not.
_VARIABLE_PATTERN = re.compile(r"""(?!\^|\.[*+]|.*[A-Z_]\.[*+])[^\s$=,;|'"\\{}]+""")

Port = Annotated[int, msgspec.Meta(ge=1, le=65_535)]


class FilesGrant(Table, frozen=True):
    read: tuple[OsText, ...] = ()
    write: tuple[OsText, ...] = ()
    devices: tuple[OsText, ...] = ()


class NetworkGrant(Table, frozen=True):
    allow: tuple[str, ...] = ()
    unix_sockets: tuple[OsText, ...] = ()
    publish: tuple[Port, ...] = ()


class EnvGrant(Table, frozen=True):
    passed: tuple[OsText, ...] = msgspec.field(default=(), name="pass")


class GrantTable(Table, frozen=True):
    """The part of a profile that widens it."""

    git: Literal["commit"] | None = None
    files: FilesGrant = FilesGrant()
    network: NetworkGrant = NetworkGrant()
    env: EnvGrant = EnvGrant()


class FilesTable(Table, frozen=True):
    read: tuple[OsText, ...] | None = None
    also_read: tuple[OsText, ...] = ()
    write: tuple[OsText, ...] = ()
    devices: tuple[OsText, ...] = ()
    read_only: tuple[OsText, ...] = ()
    deny: tuple[OsText, ...] = ()


class NetworkTable(NetworkGrant, frozen=True):
    deny: tuple[str, ...] = ()


class EnvTable(EnvGrant, frozen=True):
    drop: tuple[OsText, ...] = ()
    set: dict[OsText, OsText] = {}

    def __post_init__(self) -> None:
        for name in self.drop:
            odd = spelling.odd_character(name)
            if odd or not _VARIABLE_PATTERN.fullmatch(name):
                advice = f"it holds {odd}" if odd else "give one bare name, such as AWS_*"
                raise ValueError(f"drop: {name!r} would match no variable; {advice}")


class ProfileTable(Table, frozen=True):
    version: Literal[1] = 1
    description: str = ""
    extends: str = "workspace"
    git: Literal["read", "commit"] | None = None
    checkpoints: bool | None = None
    files: FilesTable = FilesTable()
    network: NetworkTable = NetworkTable()
    env: EnvTable = EnvTable()
    credentials: tuple[CredentialTable, ...] = ()
    limits: LimitsTable = LimitsTable()


def merge_grants(grants: Iterable[Grant | None]) -> Grant:
    merged: Grant = {}
    for grant in grants:
        for section, value in (grant or {}).items():
            if not isinstance(value, dict):
                merged[section] = value
                continue
            table = merged.setdefault(section, {})
            for key, entries in value.items():
                table[key] = list(dict.fromkeys([*table.get(key, ()), *entries]))
    return merged


class Repository(NamedTuple):
    top: str  # Of the working tree: the workspace, or a folder above it.
    folder: str  # For a linked worktree the common folder, which holds its own.


class Home(NamedTuple):
    """Where the user's own files are. policy/home.py says what is open there."""

    folders: tuple[str, ...]  # $HOME, and then the account's own. No path here has a link in it.
    private: tuple[str, ...]  # Those, and the XDG folders that lie outside them.
    variables: tuple[tuple[str, str], ...]  # The client's that may lead to a toolchain.


class Rule(NamedTuple):
    path: str
    origin: str  # Who asked for it, for errors and explanations.


@dataclass(frozen=True)
class Profile:
    """A profile for one workspace.

    The paths that widen the sandbox had their links resolved once, before any command ran. Those
    that narrow it are resolved again whenever the host changes them.
    """

    name: str
    confined: bool
    workspace: str
    base: str = ""  # The built-in profile that it extends.

    write: tuple[Rule, ...] = ()
    read: tuple[Rule, ...] = ()
    devices: tuple[Rule, ...] = ()
    unix_sockets: tuple[Rule, ...] = ()
    git_commit: bool = False
    repository: Repository | None = None
    home: Home | None = None
    cache: str | None = None
    trace: bool = False  # Report every denied operation, as it happens.
    checkpoints: bool = True  # Record what calls change, so that it can be undone.

    read_only: tuple[Rule, ...] = ()
    deny: tuple[Rule, ...] = ()
    patterns: tuple[Pattern, ...] = ()  # Of those two.
    # Denied, unless a path above names one, or something in it.
    credentials: tuple[Rule, ...] = ()
    # Corral's own config, state and socket. Nothing lifts these.
    own: tuple[Rule, ...] = ()

    hosts: tuple[HostRule, ...] = ()
    denied_hosts: tuple[HostRule, ...] = ()
    publish: tuple[int, ...] = ()
    asks_about_hosts: bool = False  # The session may ask the user about one that is not listed.
    has_ceiling: bool = False  # The administrator limits what an approval can add.
    set_problems: tuple[str, ...] = ()  # Why a network set may lack some of its hosts.
    proxy_credentials: tuple[Credential, ...] = ()  # Their hosts are among `hosts` too.

    passed_variables: tuple[str, ...] = ()
    dropped_variables: tuple[str, ...] = ()
    set_variables: tuple[tuple[str, str], ...] = ()

    limits: tuple[Limit, ...] = ()  # Only those that someone has set.

    found: Found | None = None  # Added by the executor, for its own use.

    _hash: int = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        # Each command looks its view up by profile.
        key = self.name, self.workspace, self.write, self.read, self.found
        object.__setattr__(self, "_hash", hash(key))

    def __hash__(self) -> int:
        return self._hash

    def wide_folder(self, grant: Grant | None) -> str | None:
        """Of those in `grant`, one that would give away the machine or the home."""
        files, homes = (grant or {}).get("files", {}), self.home.folders if self.home else ()
        for folder in (*files.get("read", ()), *files.get("write", ())):
            if folder == "/" or any(within(home, folder) for home in homes):
                return str(folder)
        return None


def unconfined(workspace: str) -> Profile:
    return Profile("danger-full-access", False, workspace, base="danger-full-access")

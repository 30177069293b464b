"""What a sandbox allows: a profile, as people write it and as it stands once resolved."""

from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from corral_daemon.base.ostext import OsText
from corral_daemon.base.settings import Table


class FilesTable(Table, frozen=True):
    read: tuple[OsText, ...] | None = None
    write: tuple[OsText, ...] = ()
    read_only: tuple[OsText, ...] = ()
    deny: tuple[OsText, ...] = ()


class EnvTable(Table, frozen=True):
    passed: tuple[OsText, ...] = msgspec.field(default=(), name="pass")


class ProfileTable(Table, frozen=True):
    extends: str = "workspace"
    files: FilesTable = FilesTable()
    env: EnvTable = EnvTable()


class Rule(NamedTuple):
    path: str
    origin: str  # Who asked for it, for errors and explanations.


@dataclass(frozen=True)
class Profile:
    """A profile for one workspace.

    `write` and `read` widen the sandbox, so their links were resolved once, before any command
    ran. The rest narrow it, and are resolved again whenever the host changes them.
    """

    name: str
    confined: bool
    workspace: str
    write: tuple[Rule, ...] = ()
    read: tuple[Rule, ...] = ()
    read_only: tuple[Rule, ...] = ()
    deny: tuple[Rule, ...] = ()
    # Denied, unless `read` or `write` names one, or something in it.
    credentials: tuple[Rule, ...] = ()
    # Corral's own config, state and socket. Nothing lifts these.
    own: tuple[Rule, ...] = ()
    cache: str | None = None
    passed_variables: tuple[str, ...] = ()
    _hash: int = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        # Each command looks its view up by profile.
        object.__setattr__(self, "_hash", hash((self.name, self.workspace, self.write, self.read)))

    def __hash__(self) -> int:
        return self._hash

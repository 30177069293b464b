"""The history of an environment's workspace: what each call changed, and how to take that back.

A checkpoint is a moment: the one just before a call that changed something, or one that a client
has labelled. Paths in results are relative to the workspace.
"""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from typing import Literal, NamedTuple, Protocol

from corral_daemon.base.text import on_wire
from corral_daemon.policy.profile import Profile

CheckpointKind = Literal["command", "patch", "restore", "label"]


class PathChange(NamedTuple):
    kind: Literal["add", "update", "delete"]
    path: str

    def on_wire(self) -> dict[str, str | bytes]:
        return {"kind": self.kind, "path": on_wire(self.path)}


class Checkpoint(NamedTuple):
    checkpoint: str
    kind: CheckpointKind
    time: float
    summary: str  # The command, or the label.
    call_id: str | None
    changes: list[PathChange]  # The first of them.
    change_count: int
    unrecorded: list[str]  # What the call destroyed, and no restore can bring back.


class FileDifference(NamedTuple):
    """A mode of 0 says that there is no file. The data of a link is its target."""

    path: str
    old_mode: int
    old: bytes
    new_mode: int
    new: bytes


class Comparison(NamedTuple):
    changes: list[PathChange]
    files: list[FileDifference]
    omitted: dict[str, str]  # Changed files that are not among `files`, each with the reason.


class Restored(NamedTuple):
    restored: list[str]
    conflicts: list[str]  # Changed again since, by no call. Unless forced, nothing was restored.
    unrecorded: list[str]  # Left as they are, as the store lacks one of their two versions.
    notices: list[str]
    checkpoint: str | None = None  # Restoring this one takes the restore back.


class ChangeObserver(Protocol):
    def noticed(self, notice: str) -> None:
        """Something about the workspace that the model and the user should read."""

    def changed(self, changes: Sequence[PathChange]) -> None:
        """More of what the call has changed."""


class Checkpoints(Protocol):
    """A checkpoint is named by its id or its label. Commands are recorded without being asked."""

    def recording(
        self, profile: Profile, call_id: str, summary: str, observer: ChangeObserver
    ) -> AbstractAsyncContextManager[None]:
        """Records a patch. Leaving the block raises no cancellation."""

    def tell_notices(self, observer: ChangeObserver) -> None:
        """Those that the next call would be told as it begins, such as that of a restore."""

    async def covers(self, profile: Profile) -> bool:
        """Whether all the folders that a command could write under `profile` are recorded."""

    async def create(self, profile: Profile, label: str) -> str: ...

    async def history(self, profile: Profile) -> list[Checkpoint]:
        """Oldest first."""

    async def compare(self, profile: Profile, since: str | None, until: str | None) -> Comparison:
        """With no `since`, what the latest call changed. It has nothing that `profile` denies."""

    async def restore(
        self,
        profile: Profile,
        checkpoint: str | None,
        paths: Sequence[str] | None = None,
        *,
        force: bool = False,
        dry_run: bool = False,
    ) -> Restored:
        """Takes back what calls have changed since `checkpoint`, by default the latest call.

        If the executor is killed meanwhile, the next one finishes it before anything else runs.
        """

    async def export(
        self, profile: Profile, checkpoint: str, into: str, paths: Sequence[str] | None = None
    ) -> Restored:
        """Makes the new folder `into` what the workspace was at `checkpoint`."""

"""The daemon's session behind the server, with an environment for each sandbox that Codex asks for.

They share one /tmp and one network. If the daemon is lost, the next request opens a new session.
"""

import asyncio
import os
from dataclasses import dataclass, field
from typing import Any

from .. import aio
from .._core.connection import Listener
from .._display import printable
from .._wire import os_text
from ..cli import _flags
from ..errors import CorralError
from ..results import Denial
from .narrowing import Wanted, narrowed, wanted_by, within
from .protocol import Json, Sandbox, path_of

_CEILING = "default"
_MAX_ENVIRONMENTS = 16


@dataclass
class Target:
    """Where one request is carried out."""

    client: aio.Client
    session: aio.Session
    environment: str

    @property
    def files(self) -> aio.Files:
        return self.session.files.of(self.environment)

    async def request(self, method: str, **params: object) -> Any:
        where = {"session": self.session.id, "environment_id": self.environment}
        return await self.client.request(method, **where, **params)

    def explain(self, denial: Denial) -> str:
        """For the model, which cannot lift a denial but can tell the user how to."""
        text = f"Corral's sandbox denied: {denial.operation} {printable(denial.target)}"
        if denial.operation in ("git", "env", "more"):
            text += f" ({printable(denial.evidence)})"
        if flags := _flags.spelled(denial.grant or {}):
            text += f". The user can allow it with `corral setup codex {flags}`"
        if self.environment != _CEILING:
            text += ". Codex's own sandbox settings apply too"
        return f"{text}."


@dataclass
class _Opened:
    ceiling: Target
    environments: dict[Wanted, Json] = field(default_factory=dict)
    made: int = 0


class Sessions:
    def __init__(self, settings: Json, grant: Json, is_shared: bool) -> None:
        self.folder = os.path.realpath(os.fsdecode(settings["cwd"]))
        self._settings = settings | {"purpose": "codex"}
        self._grant = grant
        self.on_event: Listener | None = None
        # Codex as a server, or started in the home, names a project with each request.
        self._follows = is_shared or within(
            os.path.realpath(os.path.expanduser("~")), [self.folder]
        )
        self._workspace = self.folder
        self._client: aio.Client | None = None
        self._opened: dict[str, _Opened] = {}
        self._lock = asyncio.Lock()

    async def target(self, sandbox: Sandbox | None, path: str) -> Target:
        """With no sandbox, `path` chooses only among the projects that Codex has named."""
        async with self._lock:
            if self._follows and sandbox and sandbox.cwd:
                self._workspace = os.path.realpath(path_of(sandbox.cwd))
            elif known := [each for each in self._opened if within(path, [each])]:
                self._workspace = max(known, key=len)
            opened = await self._open()
            wanted = wanted_by(sandbox, self._workspace)
            if wanted is None:
                return opened.ceiling
            if wanted not in opened.environments:
                await self._add(opened, wanted)
            ceiling = opened.ceiling
            return Target(ceiling.client, ceiling.session, opened.environments[wanted]["id"])

    async def close(self) -> None:
        """Returns once every process is gone."""
        client, opened = self._client, self._opened
        self._client, self._opened = None, {}
        if client:
            async with client:
                for each in opened.values():
                    await each.ceiling.session.close()

    async def _open(self) -> _Opened:
        try:
            # Asked first, since a call that fails on the way may have run.
            if self._client:
                await self._client.request("hello")
        except CorralError:
            await self.close()
        client = self._client = self._client or await aio.connect(on_event=self.on_event)
        if self._workspace not in self._opened:
            settings: Json = self._settings | {"cwd": self._workspace}
            session = await client.session(**settings)
            try:
                if self._grant:
                    await session.grant(self._grant)
            except CorralError:
                await session.close()
                raise
            self._opened[self._workspace] = _Opened(Target(client, session, _CEILING))
        return self._opened[self._workspace]

    async def _add(self, opened: _Opened, wanted: Wanted) -> None:
        ceiling = opened.ceiling

        async def allows(operation: str, path: str) -> bool:
            asked = {"operation": operation, "target": os_text(path)}
            verdict = await ceiling.request("policy.explain", **asked)
            return bool(verdict["allowed"] and not verdict["private"])

        shown = await ceiling.request("policy.show")
        profile = await narrowed(self._settings.get("profile", "workspace"), shown, wanted, allows)
        opened.made += 1
        added = {"id": f"codex-{opened.made}", "profile": profile}
        kept = dict([*opened.environments.items(), (wanted, added)][-_MAX_ENVIRONMENTS:])
        await ceiling.session.update(environments=[{"id": _CEILING}, *kept.values()])
        left_out = {"git": "git" in profile, "network": not wanted.network}
        if grant := {key: value for key, value in self._grant.items() if not left_out.get(key)}:
            await ceiling.session.grant(grant, environment_id=f"codex-{opened.made}")
        opened.environments = kept

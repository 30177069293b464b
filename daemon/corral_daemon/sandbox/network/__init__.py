"""A session's only way out: the allow-list proxy."""

from collections.abc import Awaitable, Callable

import trio

from corral_daemon.base.poller import Poller
from corral_daemon.sandbox.profile import Profile
from corral_daemon.sandbox.sandbox import Sandbox
from corral_daemon.sandbox.verdict import Denial


class Ticket:
    """One command's identity at the proxy, until its whole tree is gone."""

    variables = b""

    def close(self) -> None:
        pass


class Network:
    def __init__(self, sandbox: Sandbox, poller: Poller, nursery: trio.Nursery) -> None:
        pass

    async def prepare(self, profile: Profile) -> None:
        """Open the listeners that `profile` needs. Raises a Refusal if it cannot."""

    async def admit(
        self,
        profile: Profile,
        approve: Callable[[str, int], Awaitable[bool]],
        denied: Callable[[Denial], None],
    ) -> Ticket:
        """`approve` is asked about an unlisted host while the connection waits."""
        return Ticket()

    async def aclose(self) -> None:
        pass

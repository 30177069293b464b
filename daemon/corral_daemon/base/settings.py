"""A session's settings, as the client gives them."""

from typing import Annotated, Any

import msgspec

from corral_daemon.base import limits
from corral_daemon.base.ostext import OsText


class Settings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    cwd: OsText
    env: dict[OsText, OsText] | None = None
    umask: Annotated[int, msgspec.Meta(ge=0, le=0o777)] | None = None
    profile: str | dict[str, Any] = "workspace"
    approval: Annotated[str, msgspec.Meta(pattern="^never$")] = "never"
    linger: Annotated[float, msgspec.Meta(ge=0, le=limits.LINGER_SECONDS)] = 0
    one_shot: bool = False

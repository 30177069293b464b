"""What the params of many methods have in common."""

from typing import Annotated

import msgspec

from corral_daemon.base import limits

Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e9)]
Rows = Annotated[int, msgspec.Meta(ge=1, le=limits.SCREEN_ROWS)]
Cols = Annotated[int, msgspec.Meta(ge=1, le=limits.SCREEN_COLS)]


class Params(msgspec.Struct, forbid_unknown_fields=True):
    pass


class InSession(Params):
    session: str

"""What the params of many methods have in common."""

from typing import Annotated

import msgspec

Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e9)]


class Params(msgspec.Struct, forbid_unknown_fields=True):
    pass


class InSession(Params):
    session: str

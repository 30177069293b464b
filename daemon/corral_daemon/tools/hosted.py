"""Tools that the provider runs. They are in the menu, and never dispatched."""

from collections.abc import Iterator
from typing import NoReturn

from corral_daemon.tools.context import Context
from corral_daemon.tools.spec import Exposure, Key, Kind, Skipped, Tool

_WEB_SEARCH = Key(None, "web_search")
_ORIGIN = "the provider"


def _never(_: object) -> NoReturn:
    raise AssertionError("a hosted tool was dispatched")


def hosted_tools(context: Context) -> Iterator[Tool | Skipped]:
    """These come last, so a `web_search` from anywhere else takes its place."""
    settings = context.settings
    if not settings.provider.web_search:
        yield Skipped(_WEB_SEARCH, _ORIGIN, "off", "provider.web_search is not set")
    elif settings.web_search == "disabled":
        yield Skipped(_WEB_SEARCH, _ORIGIN, "off", "web_search is disabled")
    else:
        yield Tool(
            key=_WEB_SEARCH,
            kind=Kind.HOSTED,
            description="",
            parameters={"type": "web_search", "external_web_access": settings.web_search == "live"},
            parse=_never,
            run=_never,
            exposure=Exposure.DIRECT_MODEL_ONLY,
            origin=_ORIGIN,
        )

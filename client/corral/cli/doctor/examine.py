"""Runs one check in the sandbox and with none, and says what that shows."""

from contextlib import ExitStack
from typing import Literal, NamedTuple

from ..._link import Link
from ...errors import CorralError
from .. import _trial
from .bench import Bench
from .checks import Check

_BREACH = (
    "Do not rely on the sandbox here. Run `corral stop` and try again; if it still fails, report "
    "it with the output of `corral doctor --json` and `uname -a`."
)
_BLOCKED = "The sandbox stops what it should allow. Look for a cause in daemon.log and `dmesg`."
_UNPROVEN = (
    "The attempt fails with no sandbox too, so it shows nothing. Look for what else confines the "
    "daemon, such as a container's or a service's settings."
)


class Finding(NamedTuple):
    name: str
    guarantee: str
    result: Literal["ok", "FAILED", "unproven", "unavailable", "skipped", "error"]
    control: Literal["succeeds", "fails", "not allowed"] | None = None
    remedy: str | None = None


def _happens(link: Link, check: Check, *, confined: bool) -> bool:
    with _trial.scratch() as scratch, ExitStack() as stack:
        return check.attempt(Bench(link, scratch, stack, confined))


def examine(link: Link, check: Check, host_problem: str | None) -> Finding:
    finding = Finding(check.name, check.guarantee, "ok")
    try:
        happened = _happens(link, check, confined=True)
        finding = finding._replace(control=_control(link, check))
    except (CorralError, OSError) as error:
        code = error.code if isinstance(error, CorralError) else None
        if code == "disconnected":
            raise
        if code == "unsupported_host":
            problem = f"No confined command runs here: {host_problem or error}"
            return finding._replace(result="unavailable", remedy=problem)
        return finding._replace(
            result="skipped" if code == "forbidden" else "error", remedy=f"Not tried: {error}"
        )
    if happened != check.wanted:
        return finding._replace(result="FAILED", remedy=_BREACH if happened else _BLOCKED)
    if finding.control == "fails" and not check.host_may_refuse:
        return finding._replace(result="unproven", remedy=_UNPROVEN)
    return finding


def _control(link: Link, check: Check) -> Literal["succeeds", "fails", "not allowed"]:
    try:
        return "succeeds" if _happens(link, check, confined=False) else "fails"
    except CorralError as error:
        if error.code != "forbidden":
            raise
        return "not allowed"

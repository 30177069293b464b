"""What `doctor` says of one guarantee."""

from typing import Literal, NamedTuple

BREACH = (
    "Do not rely on the sandbox here. Run `corral stop` and try again; if it still fails, report "
    "it with the output of `corral doctor --json` and `uname -a`."
)
BLOCKED = "The sandbox stops what it should allow. Look for a cause in daemon.log and `dmesg`."
UNPROVEN = (
    "The attempt fails with no sandbox too, so it shows nothing. Look for what else confines the "
    "daemon, such as a container's or a service's settings."
)


class Finding(NamedTuple):
    name: str
    guarantee: str
    result: Literal["ok", "FAILED", "unproven", "unavailable", "skipped", "error"]
    control: Literal["succeeds", "fails", "not allowed"] | None = None
    remedy: str | None = None

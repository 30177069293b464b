"""From the sandbox that Codex asks for to a profile that allows only what both of them do.

A request cannot simply become a profile. In a profile, naming a path lifts its protection, so
Codex's "read /" would open the home. The result therefore extends the user's profile, takes away
what the request lacks, and names a path only if the daemon says that it is allowed already.
"""

import os
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, NamedTuple

from .protocol import Json, Place, Sandbox, path_of

Allows = Callable[[str, str], Awaitable[bool]]

_MINIMAL = ("/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc", "/nix/store")


class Wanted(NamedTuple):
    """Every path is real, and all but the denied ones exist."""

    write: tuple[str, ...]
    read: tuple[str, ...]
    deny: tuple[str, ...]
    network: bool


def within(path: str, folders: Iterable[str]) -> bool:
    return any(f"{path}/".startswith(f"{folder.rstrip('/')}/") for folder in folders)


def wanted_by(sandbox: Sandbox | None, workspace: str) -> Wanted | None:
    """None if the request asks for no restriction."""
    if sandbox is None or sandbox.permissions.type == "disabled":
        return None
    permissions = sandbox.permissions
    network = permissions.network == "enabled"
    if permissions.type == "external" or permissions.file_system.type == "unrestricted":
        return None if network else Wanted(("/",), (), (), network)
    cwd = path_of(sandbox.cwd) if sandbox.cwd else workspace
    roots = [path_of(root) for root in sandbox.workspace_roots] or [cwd]
    write: list[str] = []
    read: list[str] = []
    deny: list[str] = []
    for entry in permissions.file_system.entries:
        paths = [os.path.realpath(path) for path in _paths(entry.path, cwd, roots)]
        if entry.access in ("deny", "none"):
            deny += (path for path in paths if path != "/")  # What is not listed is closed anyway.
            if entry.path.pattern:
                deny += (os.path.join(root, entry.path.pattern) for root in roots)
        else:
            (write if entry.access == "write" else read).extend(filter(os.path.exists, paths))
    return Wanted(tuple(write), tuple(read), tuple(deny), network)


def _paths(place: Place, cwd: str, roots: list[str]) -> Iterable[str]:
    if place.type == "path":
        return [path_of(place.path)]
    if place.value is None:
        return ()
    # The temporary folders are left out, since each session has its own.
    known = {
        "root": ["/"],
        "minimal": _MINIMAL,
        "project_roots": roots,
        "current_working_directory": [cwd],
    }
    subpath = place.value.subpath or ""
    return [os.path.join(folder, subpath) for folder in known.get(place.value.kind, ())]


async def narrowed(profile: Any, shown: Json, wanted: Wanted, allows: Allows) -> Json:
    """`shown` is the answer to `policy.show` for `profile`, which is the ceiling."""

    def listed(key: str) -> list[str]:
        return [rule["value"] for rule in shown["rules"] if rule["key"] == key]

    table: Json = dict(profile) if isinstance(profile, dict) else {"extends": profile}
    writable = [path for path in listed("files.write") if path != shown["cache"]]
    is_confined = shown["base"] != "danger-full-access"
    if not is_confined:
        table, writable = {"extends": "workspace"}, [shown["workspace"]]

    closed = [root for root in writable if not within(root, wanted.write)]
    deeper = [p for p in wanted.write if within(p, closed) or not is_confined]
    write = [path for path in deeper if await allows("write", path)]
    inside = [path for path in wanted.read if path not in wanted.write]
    read_only = closed + [path for path in inside if within(path, writable + write)]
    # A writable root beneath a path that the request only reads.
    for root in writable:
        nearest = max(
            (p for p in (*wanted.write, *inside) if within(root, [p])), key=len, default=""
        )
        if nearest in inside:
            read_only.append(root)
    files = {
        "write": [*table.get("files", {}).get("write", ()), *write],
        "read_only": list(dict.fromkeys(read_only)),
        "deny": list(wanted.deny),
    }
    if "/" not in (*wanted.read, *wanted.write):
        private = [*listed("private"), "/tmp", "/dev", *listed("copy")]
        apart = [p for p in wanted.read if not within(p, [*private, shown["workspace"]])]
        apart = [p for p in apart if not any(within(each, [p]) for each in private)]
        files["read"] = [path for path in apart if await allows("read", path)]
        # Where /bin is a link to /usr/bin, programs still look for it by that name.
        files["read"] += [p for p in _MINIMAL if os.path.realpath(p) in files["read"]]
    table["files"] = files
    if not wanted.network and (hosts := listed("network.allow")):
        table["network"] = {"deny": hosts}
    elif wanted.network and not is_confined:
        table["network"] = {"allow": ["*"]}
    if any(os.path.basename(path) == ".git" or path in closed for path in read_only):
        table["git"] = "read"
    return table

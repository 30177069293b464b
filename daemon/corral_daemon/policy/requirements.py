"""The administrator's ceilings, which no client and no user's config can lift."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

import msgspec

from corral_daemon.base import misnamed
from corral_daemon.base.config import Parsed, invalid, parse_toml
from corral_daemon.base.errors import Refusal
from corral_daemon.base.settings import Approval, Settings, Table
from corral_daemon.base.text import OsText, within, within_any
from corral_daemon.policy import defaults
from corral_daemon.policy.hosts import HostRule
from corral_daemon.policy.limits import LimitsTable, spelled
from corral_daemon.policy.paths import PathContext, absolute, unexpanded
from corral_daemon.policy.profile import EVERYTHING, WORKSPACE, GrantTable, Profile, Rule
from corral_daemon.policy.rules import PrefixRule, patterns

PATH = "/etc/corral/requirements.toml"

# Resolves links, on the host where the profile applies.
RealPath = Callable[[str], str]


class _File(Table, frozen=True):
    version: Literal[1] = 1
    profiles: tuple[Literal["read-only", "workspace", "danger-full-access"], ...] | None = None
    approvals: (
        tuple[Literal["never", "on-request", "on-failure", "untrusted", "granular"], ...] | None
    ) = None
    one_shot: bool = False
    deny: tuple[OsText, ...] = ()
    # The most that a profile or a grant may add to a built-in profile.
    ceiling: GrantTable | None = None
    limits: LimitsTable = LimitsTable()
    rules: tuple[PrefixRule, ...] = ()

    @property
    def caps_profiles(self) -> bool:
        return self.profiles is not None or self.ceiling is not None


def _parse(path: str, text: str) -> _File:
    file = parse_toml(path, text, _File)
    try:
        for host in file.ceiling.network.allow if file.ceiling else ():
            HostRule.parse(host, path)
    except ValueError as error:
        raise invalid(path, f"ceiling.network.allow: {error}") from None
    for text in file.deny:
        if not text or defaults.is_replaced(os.path.normpath(text)):
            raise invalid(path, f"deny: {text!r} is empty, or is the sandbox's own")
        problem = unexpanded(text)
        if problem and not os.path.lexists(os.path.join("/", text)):
            raise invalid(path, f"deny: {problem}")
    if any(rule.decision == "allow" for rule in file.rules):
        raise invalid(path, "rules: a requirement's decision is `prompt` or `forbidden`")
    rules = []
    try:
        for rule in file.rules:
            patterns.check(rule.pattern)
            rules += msgspec.structs.replace(rule, origin=path).readings()
    except ValueError as error:
        raise invalid(path, f"rules: {error}") from None
    return msgspec.structs.replace(file, rules=tuple(rules))


_files = Parsed(_parse)


def approval_name(approval: Approval) -> str:
    return approval if isinstance(approval, str) else "granular"


class Forbidden(Refusal):
    """No approval could allow it."""

    def __init__(self, message: str) -> None:
        super().__init__("forbidden", message)


def _forbidden(path: str, what: str) -> Forbidden:
    return Forbidden(f"the administrator does not allow {what} ({path})")


@dataclass(frozen=True)
class Requirements:
    files: dict[str, _File]

    @classmethod
    def load(cls) -> "Requirements":
        """$CORRAL_REQUIREMENTS names a further file. It adds to the first, and lifts nothing."""
        further = os.environ.get("CORRAL_REQUIREMENTS")
        if further and not os.path.exists(further):
            raise invalid(further, "$CORRAL_REQUIREMENTS names it, and it does not exist")
        misnamed.check_folder(*os.path.split(PATH))
        return cls({path: _files.load(path) for path in (PATH, further) if path})

    @property
    def paths(self) -> list[str]:
        """Of the files that exist."""
        return list(filter(os.path.exists, self.files))

    @property
    def rules(self) -> list[PrefixRule]:
        return [rule for file in self.files.values() for rule in file.rules]

    def cap_settings(self, settings: Settings) -> Settings:
        name = approval_name(settings.approval)
        for path, file in self.files.items():
            if file.approvals is not None and name not in file.approvals:
                raise _forbidden(path, f"the policy {name}, only {', '.join(file.approvals)}")
            if file.one_shot:
                settings = msgspec.structs.replace(settings, one_shot=True)
        return settings

    def cap_profile(self, profile: Profile, where: PathContext, real_path: RealPath) -> Profile:
        """Refuses what goes too far, and adds the administrator's denied paths and limits."""
        for path, file in self.files.items():
            excess = next(_excess(file, profile, where, real_path), None)
            if excess:
                raise _forbidden(path, excess)
            # The client chooses $HOME, so `~` stands for each home that the user has.
            denied = {
                Rule(absolute(text, where.workspace, home), f"{path}: deny"): None
                for text in file.deny
                for home in where.homes
            }
            new = [rule for rule in denied if rule not in profile.deny]
            if new:
                profile = replace(profile, deny=(*profile.deny, *new))
            if file.caps_profiles and not profile.has_ceiling:
                profile = replace(profile, has_ceiling=True)
            profile = _cap_limits(profile, file.limits, path)
        return profile


def _cap_limits(profile: Profile, caps: LimitsTable, path: str) -> Profile:
    asked = {limit.name: limit.value for limit in profile.limits if not limit.is_cap}
    for cap in caps.entries(path, caps=True):
        if asked.get(cap.name, 0) > cap.value:
            raise _forbidden(path, f"limits.{cap.name} above {spelled(cap.name, cap.value)}")
        if cap not in profile.limits:
            profile = replace(profile, limits=(*profile.limits, cap))
    return profile


def _settled(path: str, where: PathContext, real_path: RealPath) -> str:
    """A link in the workspace is not followed: a command could have made it."""
    path = os.path.normpath(path)
    return path if within(path, where.workspace) else real_path(path)


def _excess(
    file: _File, profile: Profile, where: PathContext, real_path: RealPath
) -> Iterator[str]:
    if not profile.confined:
        listed = "danger-full-access" in (file.profiles or ())
        if not listed and (file.caps_profiles or file.deny):
            yield "running with no sandbox"
        return
    if not file.caps_profiles or "danger-full-access" in (file.profiles or ()):
        return
    # Each built-in profile stands for the narrower ones too.
    if file.profiles is not None and {profile.base, "workspace"}.isdisjoint(file.profiles):
        yield f"the profile {profile.base}, only {', '.join(file.profiles)}"
    ceiling = file.ceiling or GrantTable()

    def beyond(path: str, allowed: tuple[OsText, ...]) -> bool:
        tops = (absolute(text, where.workspace, where.homes[-1]) for text in allowed)
        return not any(within(path, _settled(top, where, real_path)) for top in tops)

    for path, origin in profile.write:
        if origin != WORKSPACE and beyond(path, ceiling.files.write):
            yield f"writing {path}"
    secrets = [real_path(rule.path) for rule in profile.credentials]
    # A read list without `/` takes more away than it could add.
    reads_all = any(rule.path == "/" for rule in profile.read)
    private = profile.home.private if profile.home and reads_all else ()
    for path, origin in profile.read:
        opens_home = (
            origin != EVERYTHING
            and not within(path, where.workspace)
            and any(within(path, folder) or within(folder, path) for folder in private)
        )
        if (opens_home or within_any(path, secrets)) and beyond(path, ceiling.files.read):
            yield f"reading {path}"
    yield from (f"the device {p}" for p, _ in profile.devices if beyond(p, ceiling.files.devices))
    for path, _ in profile.unix_sockets:
        if beyond(path, ceiling.network.unix_sockets):
            yield f"the socket {path}"
    hosts = [HostRule.parse(host, "") for host in ceiling.network.allow]
    yield from (f"the host {h}" for h in profile.hosts if not any(top.covers(h) for top in hosts))
    yield from (f"publishing {p}" for p in profile.publish if p not in ceiling.network.publish)
    yield from (f"passing {v}" for v in profile.passed_variables if v not in ceiling.env.passed)
    for credential in profile.proxy_credentials:
        if credential.hosts and credential.env not in ceiling.env.passed:
            yield f"sending the credential {credential.env}"
    if profile.git_commit and ceiling.git != "commit":
        yield "committing with git"

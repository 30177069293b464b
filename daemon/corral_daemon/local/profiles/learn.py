"""From the denials of a trace to the least that a profile must add, for a person to review.

The command chooses what it tries, so a proposal is its wish list. What a hasty review would regret
most is therefore never in it.
"""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable

from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.executor.interface import ProfileEntry, Proposal
from corral_daemon.local.profiles.resolve import pin_grant
from corral_daemon.local.sandbox import copies
from corral_daemon.local.sandbox.paths import with_parents
from corral_daemon.policy import defaults
from corral_daemon.policy.denial import Denial
from corral_daemon.policy.hosts import HostRule, is_literal
from corral_daemon.policy.network import is_loopback, special_kind
from corral_daemon.policy.paths import PathContext
from corral_daemon.policy.profile import Grant, Profile

# If more of a folder's names than this lead to what is wanted, the folder is proposed.
_MOST_SIBLINGS = 8
_READ, _WRITE, _HOST = "files.read", "files.write", "network.allow"
_NOT_UTF8 = "a profile cannot spell a name that is not UTF-8"
_SOCKET = "a socket's server acts outside the sandbox, and may hold keys. Name it if you trust it"


def propose(
    denials: Iterable[Denial],
    profile: Profile,
    where: PathContext,
    check: Callable[[Grant], object],
) -> Proposal:
    """`check` raises a Refusal for a grant that the session could not be given."""
    vetting = _Vetting(profile, check)
    wanted: dict[ProfileEntry, list[Denial]] = defaultdict(list)
    left_out: dict[str, list[Denial]] = defaultdict(list)
    for denial in denials:
        try:
            entries = _entries(pin_grant(denial.grant or {}, where))
        except Refusal as refusal:
            # The wire carries a byte that is not UTF-8 as this escape.
            left_out[_NOT_UTF8 if "\\udc" in denial.target else refusal.message].append(denial)
            continue
        reason = vetting.reason_against(denial, entries)
        if reason:
            left_out[reason].append(denial)
        else:
            for entry in entries:
                wanted[entry].append(denial)
    for key in (_WRITE, _READ):
        _drop_covered(wanted)
        _add_busy_folders(wanted, key, vetting)
    _drop_covered(wanted)

    room = limits.PROFILE_PATHS // 2
    kept: dict[ProfileEntry, list[Denial]] = {}
    for count, (entry, causes) in enumerate(sorted(wanted.items())):
        reason = (
            vetting.refusal(entry) if count < room else f"a proposal has at most {room} entries"
        )
        if reason:
            left_out[reason] += causes
        else:
            kept[entry] = causes
    return Proposal(kept, dict(left_out))


def _entries(grant: Grant) -> list[ProfileEntry]:
    entries = [ProfileEntry("git", grant["git"])] if grant.get("git") else []
    for section in ("files", "network"):
        for key, values in grant.get(section, {}).items():
            entries += (ProfileEntry(f"{section}.{key}", value) for value in values)
    return entries


class _Vetting:
    def __init__(self, profile: Profile, check: Callable[[Grant], object]) -> None:
        self._check = check
        # Also those that are absent: a command could plant them.
        self._credentials = {os.path.realpath(path) for path, _ in profile.credentials}
        self._holders = with_parents([*self._credentials, *(path for path, _ in profile.own)])
        self._read_only = {os.path.realpath(path) for path, _ in profile.read_only}

    def reason_against(self, denial: Denial, entries: list[ProfileEntry]) -> str | None:
        if _lies_in(denial.target, self._credentials):
            return "credentials are never proposed"
        if denial.operation == "write" and "__pycache__" in denial.target.split("/"):
            return "Python does without its bytecode cache"
        if denial.operation == "env":
            return "secret variables are never proposed"
        if not entries:
            return "no grant allows it"
        if denial.operation == "write" and _lies_in(denial.target, self._read_only):
            return "the profile keeps it read-only"
        return next(filter(None, map(self.danger, entries)), None)

    def danger(self, entry: ProfileEntry) -> str | None:
        key, value = entry
        if key == "network.unix_sockets":
            return _SOCKET
        if key == _HOST and _is_internal(HostRule.parse(value, "").host):
            return "a private or link-local address may serve a cloud's credentials"
        if key not in (_READ, _WRITE):
            return None
        if value in self._holders or _lies_in(value, self._credentials):
            advice = ". If the command makes a folder there, make it first" if key == _WRITE else ""
            return f"it would open {value}, where credentials are kept{advice}"
        if value.endswith("_history") or copies.secrets_in_files([value]):
            return "it may hold secrets"
        if value in defaults.PRIVATE_FOLDERS:
            return f"it would open the host's {value}"
        if key == _WRITE and not set(value.split("/")).isdisjoint(defaults.PROTECTED_NAMES):
            return "programs outside the sandbox run what it holds"
        return None

    def refusal(self, entry: ProfileEntry) -> str | None:
        section, _, key = entry.key.partition(".")
        try:
            self._check({section: {key: [entry.value]} if key else entry.value})
        except Refusal as refusal:
            return refusal.message
        return None


def _lies_in(path: str, folders: set[str]) -> bool:
    return not folders.isdisjoint(with_parents([path]))


def _is_internal(host: str) -> bool:
    return (
        is_literal(host)
        and host != "localhost"
        and not is_loopback(host)
        and bool(special_kind(host))
    )


def _drop_covered(wanted: dict[ProfileEntry, list[Denial]]) -> None:
    """A path covers all beneath it, and what is writable is readable."""
    for entry in [entry for entry in wanted if entry.key in (_READ, _WRITE)]:
        above = sorted(with_parents([entry.value]))
        covers = (ProfileEntry(key, path) for key in (_WRITE, entry.key) for path in above)
        widest = next(cover for cover in covers if cover in wanted)
        if widest != entry:
            wanted[widest] += wanted.pop(entry)


def _add_busy_folders(
    wanted: dict[ProfileEntry, list[Denial]], key: str, vetting: _Vetting
) -> None:
    paths = with_parents(entry.value for entry in wanted if entry.key == key)
    for folder, count in Counter(map(os.path.dirname, paths)).items():
        whole = ProfileEntry(key, folder)
        if count > _MOST_SIBLINGS and not (vetting.danger(whole) or vetting.refusal(whole)):
            wanted.setdefault(whole, [])

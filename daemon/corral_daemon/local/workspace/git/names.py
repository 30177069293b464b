"""What the commit grant lets change in a git folder, by name."""

import fnmatch
import functools
import re
from collections.abc import Iterable
from enum import Enum, auto

from corral_daemon.base.ostext import within

# Git may write through these as it does through any ref, so their content matters.
PSEUDO_REFS = (
    "ORIG_HEAD",
    "FETCH_HEAD",
    "MERGE_HEAD",
    "CHERRY_PICK_HEAD",
    "REVERT_HEAD",
    "REBASE_HEAD",
    "AUTO_MERGE",
    "MERGE_AUTOSTASH",
)
_PLAIN = (
    "COMMIT_EDITMSG",
    "TAG_EDITMSG",
    "NOTES_EDITMSG",
    "MERGE_MSG",
    "MERGE_MODE",
    "SQUASH_MSG",
    "shallow",
)
# An operation in progress. These hold commands to run, and name programs and files.
OPERATIONS = ("rebase-merge", "rebase-apply", "sequencer")
# What git keeps for itself and can do without.
_SCRATCH = re.compile(
    r"(rr-cache|MERGE_RR|BISECT_\w+|gc\.\w+|info/refs.*|(shared)?index[._].*|packed-refs\.new)"
)
NESTS = ("modules", "worktrees")


class Kind(Enum):
    REF = auto()
    LOG = auto()
    INDEX = auto()
    STATE = auto()
    # The rest never reach the host.
    OPERATION = auto()
    SCRATCH = auto()
    SETTING = auto()


CARRIED = (Kind.REF, Kind.LOG, Kind.INDEX, Kind.STATE)
_BY_FOLDER = {"refs": Kind.REF, "logs": Kind.LOG, **dict.fromkeys(OPERATIONS, Kind.OPERATION)}
_BY_NAME = {
    "HEAD": Kind.REF,
    "packed-refs": Kind.REF,
    "index": Kind.INDEX,
    **dict.fromkeys((*PSEUDO_REFS, *_PLAIN), Kind.STATE),
}


def kind_of(name: str) -> Kind:
    """`name` is relative to one git folder, and lies outside its objects and nested folders."""
    if kind := _BY_NAME.get(name) or _BY_FOLDER.get(name.partition("/")[0]):
        return kind
    return Kind.SCRATCH if _SCRATCH.fullmatch(name) else Kind.SETTING


_OWN = (
    *(name + suffix for name in _BY_NAME for suffix in ("", ".lock")),
    *("refs", "refs/*", "logs", "logs/*"),
    *("objects/[0-9a-f][0-9a-f]", "objects/[0-9a-f][0-9a-f]/*", "objects/pack", "objects/pack/*"),
    *("objects/tmp_obj*", "objects/maintenance.lock"),
    *("packed-refs.new", "index.stash.*", "next-index-*.lock"),
)
# Those of them that git writes in place, and that cannot mislead it whatever they hold.
IN_PLACE = (*_PLAIN, "FETCH_HEAD", "MERGE_HEAD", "AUTO_MERGE", "logs", "logs/*")
# Those that it creates, fills and then renames or removes.
DRAFTS = (
    *(f"{name}.lock" for name in _BY_NAME),
    *("index.lock.lock", "refs/*.lock"),
    *("objects/[0-9a-f][0-9a-f]/tmp_obj*", "objects/tmp_obj*", "objects/maintenance.lock"),
    *("objects/pack/tmp_*", "objects/pack/.tmp-*", "objects/pack/*.keep"),
    *("packed-refs.new", "index.stash.*", "next-index-*.lock"),
)
# On a brokered host, what commands write here stays in the session (broker/shadows.c).
SHADOWED = (*OPERATIONS, *(f"{each}/*" for each in OPERATIONS), "BISECT_*", "rebased-patches")
# But for these, which only name a commit. The daemon tells the model of it.
AUTOSTASHES = ("rebase-merge/autostash", "rebase-apply/autostash")
_ALLOWED = (*_OWN, *(f"{nest}/*/{pattern}" for nest in NESTS for pattern in _OWN))
# A star also matches slashes, and a submodule may be called `a/logs/b`: in a nested folder, these
# names are refused at any depth.
_NEVER = (
    *("config", "config.*", "commondir", "commondir.*", "gitdir", "gitdir.*", "sharedindex.*"),
    *("MERGE_RR", "BISECT_*"),
    *(
        folder + rest
        for folder in ("hooks", "info", "branches", "rr-cache", *OPERATIONS)
        for rest in ("", "/*")
    ),
)
_REFUSED = (
    "objects/info",
    "objects/info/*",
    *(f"{nest}/*/{pattern}" for nest in NESTS for pattern in _NEVER),
)


def commit_patterns(git_folder: str) -> tuple[list[str], list[str]]:
    """The allowed and the refused paths, for fnmatch(3) with no flags. Refused wins.

    They include the lock and temporary files of a git that works in the folder itself.
    """
    return patterns_in(git_folder, _ALLOWED), patterns_in(git_folder, _REFUSED)


def patterns_in(folder: str, patterns: Iterable[str]) -> list[str]:
    # Brackets escape in Python's fnmatch too, where a backslash does not.
    escaped = re.sub(r"[*?[]", r"[\g<0>]", folder).replace("\\", r"[\\]")
    return [f"{escaped}/{each}" for each in patterns]


@functools.lru_cache(maxsize=16)
def _matchers(git_folder: str) -> list[re.Pattern[str]]:
    lists = commit_patterns(git_folder)
    return [re.compile("|".join(map(fnmatch.translate, patterns))) for patterns in lists]


def may_commit(git_folder: str, path: str) -> bool:
    """Whether the commit grant lets a change to `path` reach the host."""
    allowed, refused = _matchers(git_folder)
    return bool(allowed.match(path)) and not refused.match(path)


def wants_commit(git_folder: str, path: str) -> bool:
    """Whether the grant would help a git that could not write to `path`."""
    parts = path[len(git_folder) + 1 :].split("/")
    return (
        may_commit(git_folder, path)
        or parts[-1] == "objects"
        or not {*parts}.isdisjoint(OPERATIONS)
    )


def holds_commits(git_folder: str, path: str) -> bool:
    """Whether the grant could change `path`, or something in it."""
    return within(path, git_folder) and any(
        may_commit(git_folder, path + rest) for rest in ("", "/HEAD", "/pack", "/name/HEAD")
    )

"""What commands may do to each name in a git folder. A name that is not listed is read-only.

The broker gets this very table, and native/src/common/protocol.h says what each kind allows. In a
pattern, `*` stays within one name, and a closing `**` also covers all beneath it. The first match
counts. The folder of a linked worktree, `worktrees/NAME`, takes the same names.
"""

import functools
from fnmatch import fnmatchcase

from corral_native.cell import GitKind

Table = tuple[tuple[GitKind, str], ...]

OPERATIONS = ("rebase-merge", "rebase-apply", "sequencer")

# Git LFS stores a file whenever it looks at one that has been touched, even for `git status`.
_LFS = {
    GitKind.FOLDER: "lfs/tmp lfs/tmp/** lfs/objects lfs/objects/?? lfs/objects/??/??",
    GitKind.DRAFT: "lfs/tmp/**",
    GitKind.CHECKED: "lfs/objects/??/??/*",
}
_COMMITS = {
    GitKind.FOLDER: """
        refs/** logs logs/** objects/?? objects/pack objects/tmp_objdir-** info NOTES_MERGE_WORKTREE
        rebase-merge rebase-apply sequencer worktrees worktrees/* worktrees/*/refs
        worktrees/*/reftable lfs lfs/incomplete lfs/logs lfs/cache lfs/cache/**
    """,
    GitKind.TODO: "rebase-merge/git-rebase-todo sequencer/todo",
    GitKind.STATE: """
        rebase-*/head-name rebase-*/strategy rebase-*/strategy_opts rebase-apply/apply-opt
        rebase-merge/refs-to-delete rebase-merge/update-refs sequencer/opts
        rebase-merge/trailer BISECT_START MERGE_AUTOSTASH MERGE_HEAD AUTO_MERGE
        worktrees/*/HEAD worktrees/*/gitdir worktrees/*/commondir worktrees/*/locked
        worktrees/*/config.worktree worktrees/*/refs/heads objects/pack/pack-*.promisor
    """,
    GitKind.CHECKED: """
        HEAD config config.worktree packed-refs reftable/tables.list objects/pack/pack-*.idx
    """,
    GitKind.INDEX: "index",
    GitKind.REF: """
        refs/** ORIG_HEAD CHERRY_PICK_HEAD REVERT_HEAD REBASE_HEAD BISECT_HEAD BISECT_EXPECTED_REV
        NOTES_MERGE_PARTIAL NOTES_MERGE_REF
    """,
    GitKind.LOG: "logs/**",
    GitKind.PLAIN: """
        COMMIT_EDITMSG* TAG_EDITMSG NOTES_EDITMSG EDIT_DESCRIPTION ADD_EDIT.patch
        addp-hunk-edit.diff MERGE_MSG* MERGE_MODE SQUASH_MSG FETCH_HEAD
        BISECT_LOG BISECT_NAMES BISECT_TERMS BISECT_RUN BISECT_ANCESTORS_OK
        BISECT_FIRST_PARENT shallow rebased-patches info/exclude info/sparse-checkout
        NOTES_MERGE_WORKTREE/* lint-staged_unstaged.patch lfs/incomplete/* lfs/logs/* lfs/cache/**
    """
    # What a rebase, `am` or a series of picks keeps that names no program, option or ref.
    + " ".join(
        f"{folder}/{name}"
        for folder, names in {
            "rebase-*": """
                onto orig-head autostash author-script patch quiet verbose signoff gpg_sign_opt
                allow_rerere_autoupdate
            """,
            "rebase-merge": """
                done end msgnum interactive message message-squash message-fixup current-fixups
                amend stopped-sha squash-onto rewritten-list rewritten-pending dropped
                git-rebase-todo.backup drop_redundant_commits keep_redundant_commits
                reschedule-failed-exec no-reschedule-failed-exec cdate_is_adate ignore_date
            """,
            "rebase-apply": """
                [0-9][0-9][0-9][0-9]* next last msg info final-commit original-commit rewritten
                threeway sign utf8 keep messageid scissors quoted-cr rerere-autoupdate rebasing
                applying abort-safety dirtyindex patch-merge-index
            """,
            "sequencer": "head abort-safety",
        }.items()
        for name in names.split()
    ),
    GitKind.OBJECT: """
        objects/??/[0-9a-f]* objects/pack/pack-*.pack objects/pack/pack-*.rev
        objects/pack/pack-*.mtimes reftable/0x*.ref
    """,
    # The last few are for editors. An unknown file of a rebase thus never outlasts its command.
    GitKind.DRAFT: """
        objects/??/tmp_obj* objects/tmp_obj** objects/maintenance objects/pack/tmp_*
        objects/pack/.tmp-* objects/pack/*.keep reftable/0x* packed-refs.new index.stash.*
        next-index-* shallow_* sed?????? .*.sw? rebase-merge/* rebase-apply/* sequencer/*
    """,
}


def _table(patterns: dict[GitKind, str]) -> Table:
    return tuple((kind, pattern) for kind, text in patterns.items() for pattern in text.split())


FOR_LFS = _table(_LFS)
FOR_COMMITS = _table(_COMMITS) + FOR_LFS

# What the guard cannot allow is switched off, as git would fail on it in the middle of other work.
SETTINGS_UNDER_THE_GRANT = {
    "rerere.enabled": "false",  # Its records would steer the user's later merges.
    "gc.auto": "0",
    "maintenance.auto": "false",
    "repack.updateServerInfo": "false",
    "fetch.writeCommitGraph": "false",
    # An index must be whole to be checked.
    "core.splitIndex": "false",
    "index.sparse": "false",
}


def split_worktree(name: str) -> tuple[str, str]:
    """The folder of the linked worktree that `name` lies in, if any, and the name within that."""
    parts = name.split("/", 2)
    if parts[0] == "worktrees" and len(parts) == 3:
        return f"worktrees/{parts[1]}", parts[2]
    return "", name


def _matches(pattern: str, name: str) -> bool:
    wanted, parts = pattern.lower().split("/"), name.lower().split("/")
    if len(parts) != len(wanted) and not (len(parts) > len(wanted) and pattern.endswith("**")):
        return False
    return all(map(fnmatchcase, parts, wanted))


def _look_up(table: Table, name: str, *, as_folder: bool) -> GitKind:
    for spelling in dict.fromkeys((name, split_worktree(name)[1])):
        for kind, pattern in table:
            if (kind is GitKind.FOLDER) == as_folder and _matches(pattern, spelling):
                return kind
    return GitKind.CLOSED


@functools.lru_cache(maxsize=1024)
def kind_of(name: str, table: Table = FOR_COMMITS) -> GitKind:
    """`name` is relative to its git folder."""
    if not name.lower().endswith(".lock"):
        return _look_up(table, name, as_folder=False)
    if not name.endswith(".lock"):  # It is a lock on some file systems, and a ref on others.
        return GitKind.CLOSED
    locked = kind_of(name[: -len(".lock")], table)
    return GitKind.CLOSED if locked is GitKind.CLOSED else GitKind.DRAFT


def may_be_folder(name: str, table: Table = FOR_COMMITS) -> bool:
    return _look_up(table, name, as_folder=True) is GitKind.FOLDER


def may_change(name: str, table: Table = FOR_COMMITS) -> bool:
    return kind_of(name, table) is not GitKind.CLOSED or may_be_folder(name, table)


def holds_commits(name: str) -> bool:
    """Whether committing needs to change `name`, or something in it."""
    name = split_worktree(name)[1]
    if name.partition("/")[0] in ("config", "config.worktree", "info", "lfs"):
        return False
    return name in ("", "objects", "refs", "reftable", "modules") or may_change(name)

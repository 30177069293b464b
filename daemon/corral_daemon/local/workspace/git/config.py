"""Reads git's config files, and judges which changes to one are only data.

Many settings name a program, and more come with each release of git, so the allowed ones are listed
and all others must stay as they are. A remote is the hard case: git runs the hooks of a repository
on this machine when it pushes there, and it takes a name that is no remote for a path.
"""

import contextlib
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

from corral_daemon.policy.secrets.files import without_secrets

_BOOLEAN = "(?i:|true|false|yes|no|on|off|0|1)"
_TEXT = r"[^\0-\x08\x0b-\x1f\x7f]*"
_LINE = r"[^\0-\x1f\x7f]*"
_REF = r"[^\0- \x7f:\\-][^\0- \x7f:\\]*"

# By the values that they take. `*` is any subsection.
_LISTED = {
    _LINE: "user.name user.email author.name author.email committer.name committer.email",
    _TEXT: "branch.*.description",
    _BOOLEAN: """
        core.filemode core.ignorecase core.quotepath fetch.prune push.autosetupremote
        push.followtags rebase.autostash rebase.autosquash rebase.updaterefs merge.autostash
        remote.*.prune remote.*.skipdefaultupdate lfs.*.locksverify
    """,
    # Git refuses to start if one of these has a value that it does not know.
    f"{_BOOLEAN}|input": "core.autocrlf",
    f"{_BOOLEAN}|warn": "core.safecrlf",
    f"{_BOOLEAN}|auto|always|never": "color.ui",
    f"{_BOOLEAN}|only": "pull.ff merge.ff",
    f"{_BOOLEAN}|merges|interactive": "pull.rebase branch.*.rebase",
    f"{_BOOLEAN}|copies": "diff.renames",
    f"{_BOOLEAN}|always|inherit|simple": "branch.autosetupmerge",
    "never|local|remote|always": "branch.autosetuprebase",
    "lf|crlf|native": "core.eol",
    "merge|diff3|zdiff3": "merge.conflictstyle",
    "nothing|current|upstream|simple": "push.default",
    "default|myers|minimal|patience|histogram": "diff.algorithm",
    r"create|always|never|warn(-if-not-\S+)?": "remote.*.followremotehead",
    "0": "lfs.repositoryformatversion",
    "none|basic|negotiate": "lfs.*.access",
    _REF: """
        init.defaultbranch branch.*.merge branch.*.vscode-merge-base branch.*.gh-merge-base
        remote.*.gh-resolved
    """,
    rf"[+^]?(HEAD|refs/{_REF})(:refs/{_REF})?": "remote.*.fetch",
    r"--tags|--no-tags": "remote.*.tagopt",
}
_VALUES = {key: re.compile(value) for value, keys in _LISTED.items() for key in keys.split()}
_URLS = ("remote.*.url", "remote.*.pushurl")
_NAMING_A_REMOTE = ("branch.*.remote", "branch.*.pushremote", "remote.pushdefault")
_ALLOWED = {*_VALUES, *_URLS, *_NAMING_A_REMOTE}
_USUAL_REMOTES = ("origin", "upstream")  # People and scripts use these without looking.
# Renaming or removing a branch or a remote takes all of its settings along.
_MOVABLE = ("branch.*.", "remote.*.")

# The grammar of git's config.c. Whatever it does not cover is refused.
_ESCAPE = r'\\[\ntbn\\"]'
_TOKEN = re.compile(
    rf"""[ \t\r\n]++ | [#;][^\n]*+
    | \[ (?P<section>[A-Za-z0-9.-]++) (?: [ \t]++ "(?P<subsection>(?:[^"\\\n]|\\.)*+)" )? \]
    | (?P<key>[A-Za-z][A-Za-z0-9-]*+) [ \t]*+
      (?: (?=\n|\Z) | = (?P<raw>(?:[^"\\\n#;]++ | {_ESCAPE} | "(?:[^"\\\n]++|{_ESCAPE})*+")*+)
                        (?=[\n#;]|\Z) )
    """,
    re.VERBOSE,
)
# The name of a branch or a path may look like a secret. A URL may stand for a remote's name.
_NAMES = re.compile(
    rb"""(?ix)(?!.*://)\s*(?:\[(?:branch|submodule|remote)\ "[^"]*"\]\s*\Z
    |(?:[\w-]*merge[\w-]*|fetch|push|remote|worktree|description|signingkey|name)\s*=)"""
)
_ESCAPED = {"\n": "", "t": "\t", "b": "\b", "n": "\n"}


class Refused(Exception):
    """A change that must not reach a git folder. The message says why."""


class Setting(NamedTuple):
    name: str  # As `git config` spells it.
    raw: str | None  # The value as it is written. None for a key that stands alone.
    span: tuple[int, int]  # Of that.

    @property
    def subsection(self) -> str:
        return self.name.partition(".")[2].rpartition(".")[0]

    @property
    def key(self) -> str:
        """The name, with `*` for any subsection."""
        parts = self.name.split(".")
        return f"{parts[0]}.*.{parts[-1]}" if len(parts) > 2 else self.name

    @property
    def value(self) -> str:
        def unquote(mark: re.Match[str]) -> str:
            return "" if mark[1] is None else _ESCAPED.get(mark[1], mark[1])

        return re.sub(r'(?s)\\(.)|"', unquote, (self.raw or "").strip(" \t\r"))


def normalize(text: str) -> str:
    return text.removeprefix("\ufeff").replace("\r\n", "\n")


def parse(text: str) -> list[Setting]:
    """`text` is normalized. This is strict, as git must see the very same settings."""
    if "\0" in text or "\r" in text:
        raise Refused("it holds a NUL or a stray carriage return")
    return list(_settings(text))


def read(text: str) -> list[Setting]:
    """Those before the first fault, if there is one. Git would not go on either."""
    settings = []
    with contextlib.suppress(Refused):
        for setting in _settings(normalize(text)):
            settings.append(setting)
    return [setting for setting in settings if "\0" not in f"{setting.name}{setting.raw}"]


def values(settings: list[Setting], key: str) -> list[str]:
    return [setting.value for setting in settings if setting.key == key]


def public_copy(data: bytes) -> bytes | None:
    """A repository's config with no secret in it, or None if it has none."""
    lines = data.splitlines(keepends=True)
    kept = [line if _NAMES.match(line) else without_secrets("gitconfig", line) for line in lines]
    return None if kept == lines else b"".join(kept)


def _settings(text: str) -> Iterator[Setting]:
    prefix, at = "", 0
    while at < len(text):
        token = _TOKEN.match(text, at)
        if not token:
            line = text.count("\n", 0, at) + 1
            raise Refused(f"line {line} is not valid in a git config")
        at = token.end()
        if token["section"]:
            prefix = f"{token['section'].lower()}."
            if token["subsection"] is not None:
                prefix += re.sub(r"\\(.)", r"\1", token["subsection"]) + "."
        elif token["key"]:
            yield Setting(prefix + token["key"].lower(), token["raw"], token.span("raw"))


def check_change(old_text: str, new_text: str, check_url: Callable[[str], None]) -> str:
    """The text to store. `check_url` raises Refused for a remote that commands could fill."""
    old = parse(normalize(old_text))
    text = normalize(new_text)
    new = parse(text)
    _check_unlisted(old, new)
    _check_moved(old, new)
    known = {(setting.key, setting.raw) for setting in old}
    for setting in new:
        if setting.key in _ALLOWED and (setting.key, setting.raw) not in known:
            _check_value(setting, check_url)
    rewritten = _follow_remotes(old, new, text, check_url)
    return new_text if rewritten == text else rewritten


def is_listed(setting: Setting) -> bool:
    """Whether it is only data, whatever else the config holds."""
    return setting.key in _VALUES and bool(_VALUES[setting.key].fullmatch(setting.value))


def _not_listed(name: str) -> Refused:
    return Refused(
        f"{name} is not among the settings that are only data, so only the user can change it. "
        "`git -c` sets it for one command"
    )


def _check_unlisted(old: list[Setting], new: list[Setting]) -> None:
    """Their order counts too, as the last of two values wins."""

    def fixed(settings: list[Setting]) -> list[tuple[str, str | None]]:
        return [
            (setting.name, setting.raw)
            for setting in settings
            if setting.key not in _ALLOWED and not setting.key.startswith(_MOVABLE)
        ]

    before, after = fixed(old), fixed(new)
    if before != after:
        changed = sorted({name for name, _ in set(before) ^ set(after)})
        raise _not_listed(changed[0] if changed else "the order of the settings")


def _check_moved(old: list[Setting], new: list[Setting]) -> None:
    """An unlisted setting of a branch or a remote may only go with it to a new name."""

    def unlisted(settings: list[Setting]) -> Counter[tuple[str, str, str | None]]:
        return Counter((s.key, s.subsection, s.raw) for s in settings if s.key not in _ALLOWED)

    taken = {setting.name.rpartition(".")[0] for setting in old}
    left = Counter((key, raw) for key, _, raw in (unlisted(old) - unlisted(new)).elements())
    for key, subsection, raw in (unlisted(new) - unlisted(old)).elements():
        name = key.replace("*", subsection)
        if name.rpartition(".")[0] in taken or not left[key, raw]:
            raise _not_listed(name)
        left[key, raw] -= 1


def _check_value(setting: Setting, check_url: Callable[[str], None]) -> None:
    if not _VALUES.get(setting.key, re.compile(_LINE)).fullmatch(setting.value):
        raise Refused(f"{setting.name} cannot take the value {setting.value!r:.200}")
    is_odd = not setting.value or "\\" in str(setting.raw)
    if is_odd and setting.key in (*_URLS, *_NAMING_A_REMOTE):
        raise Refused(f"{setting.name} is empty, or holds a backslash")
    if setting.key in _URLS:
        check_url(setting.value)


def _remotes(settings: list[Setting]) -> set[str]:
    return {setting.subsection for setting in settings if setting.key == "remote.*.url"}


def _follow_remotes(
    old: list[Setting], new: list[Setting], text: str, check_url: Callable[[str], None]
) -> str:
    """No branch may be left naming a remote that is not there, which git would take for a path.

    `git remote rename` mends the branches only in a later write, so that is done here at once.
    """
    before, after = _remotes(old), _remotes(new)
    removed, added = before - after, after - before
    for name in removed.intersection(_USUAL_REMOTES):
        raise Refused(
            f"with no remote called {name}, `git push {name}` would run the hooks of a folder of "
            "that name. Use `git remote set-url`, or remove it outside the sandbox. Git may have "
            "deleted its tracking branches already: `git fetch` and `git branch -u` restore them"
        )
    for name in added:
        if not re.fullmatch(r"\w[\w./-]*", name):
            raise Refused(f"{name!r:.200} cannot be the name of a remote")
    known = {setting.value for setting in old if setting.key in _NAMING_A_REMOTE} - removed
    for setting in reversed(new):
        if setting.key not in _NAMING_A_REMOTE or setting.value in {".", *after, *known}:
            continue
        if setting.value in removed and len(added) == 1:
            start, end = setting.span
            text = f"{text[:start]} {min(added)}{text[end:]}"
        else:
            check_url(setting.value)
    return text

"""The names that are protected at any depth, and what was found under them for one profile."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from corral_daemon.base.text import within
from corral_daemon.policy.defaults import PROTECTED_NAMES

SETTINGS_NAMES = frozenset(PROTECTED_NAMES) - {".git"}
# In the home. They may be links into a workspace, as with a project of dotfiles.
USERS_SETTINGS = (
    *(".claude.json", ".claude/settings.json", ".claude/hooks", ".gemini/settings.json"),
    *(".codex/config.toml", ".codex/hooks.json", ".cursor/mcp.json", ".cursor/hooks.json"),
    *(".config/opencode/opencode.json", ".config/opencode/opencode.jsonc"),
    *(".config/Code/User/settings.json", ".config/Code/User/tasks.json"),
    ".config/zed/settings.json",
)
RUN_OUTSIDE = "programs outside the sandbox run what it holds"
SETTINGS = "it is a tool's settings, which commands read with any secret taken out"
GIT_SECRETS = "it holds secrets, so commands read a copy without them"
STAND_INS = "it holds secrets, so commands read a copy with stand-ins"

_ENV_FILE = re.compile(r"(?is)\.env(?:rc)?(?:[._~-].*)?|.+\.env|\.flaskenv|\.dev\.vars(?:\..*)?")
# A project's own settings for a registry, where the user may have put a token.
REGISTRY_SETTINGS = (".npmrc", ".yarnrc", ".yarnrc.yml", ".pypirc")
_EXAMPLE = re.compile(
    r"(?i)(?<![a-z])(?:example|sample|template|tmpl|dist|defaults?|schema)(?![a-z])"
)
# A package's test data is no secret of the user's, and a copy would keep it from being removed.
_PACKAGES = ("/node_modules/", "/site-packages/")


class NamedByGit(NamedTuple):
    """What the config of the user's repository leads to, outside its working tree."""

    includes: tuple[str, ...] = ()
    files: tuple[str, ...] = ()  # Such as a list of names to ignore.
    programs: tuple[str, ...] = ()


class Found(NamedTuple):
    """What the index of a profile's folders held just before a launch. Pairs end in an origin."""

    roots: tuple[str, ...] = ()  # The writable folders that are watched at every depth.
    protected: tuple[tuple[str, str], ...] = ()  # Those that exist, and are made read-only.
    programs: frozenset[str] = frozenset()  # Hooks and included files, present or absent.
    denied: tuple[tuple[str, str], ...] = ()  # By patterns.
    read_only: tuple[tuple[str, str], ...] = ()
    # It grows when a match is replaced, which makes the mount over it drop off.
    match_changes: int = 0
    stand_ins: tuple[str, ...] = ()
    git_configs: tuple[str, ...] = ()  # The user's that hold secrets.
    made_repositories: frozenset[str] = frozenset()  # The roots whose `.git` a command made.
    named_by_git: NamedByGit = NamedByGit()

    def ungranted_part(self, path: str, writable: Iterable[str]) -> str | None:
        """The protected name or program that a grant must name, for a write to `path` to last."""
        for root in self.roots:
            part = _protected_part(path, root, self.programs)
            if part and not (is_harmless(path) or is_granted(path, part, root, writable)):
                return part
        return None


def may_hold_secrets(path: str) -> bool:
    """By its name, as a `.env` file or a registry's settings."""
    name = path.rpartition("/")[2]
    if not (_ENV_FILE.fullmatch(name) or name in REGISTRY_SETTINGS) or _EXAMPLE.search(name):
        return False
    return not any(folder in path for folder in _PACKAGES)


def is_harmless(path: str) -> bool:
    """Of a file in a protected folder. Project templates and `git init` make these."""
    folder, _, name = path.rpartition("/")
    if folder.endswith("/hooks"):
        return name.endswith(".sample")
    return path.endswith("/.vscode/extensions.json")


def holds_checkouts(folder: str) -> bool:
    """Claude Code keeps whole working trees among its settings."""
    return folder.endswith("/.claude/worktrees")


def _protected_part(path: str, root: str, programs: frozenset[str]) -> str | None:
    """The protected name or program in `root` that `path` is, or lies in."""
    found, at = None, root
    for name in path[len(root) + 1 :].split("/") if within(path, root) else ():
        at = f"{at}/{name}"
        if holds_checkouts(at):
            found = None
        elif not found and (name.lower() in SETTINGS_NAMES or name == ".git" or at in programs):
            found = at
    return found


def is_granted(path: str, part: str, root: str, writable: Iterable[str]) -> bool:
    """Only naming the protected `part` opens it, or naming something in it."""
    return any(each != root and within(path, each) and within(each, part) for each in writable)

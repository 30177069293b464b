"""Finds what the user's git runs or reads as config outside its own folder."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from corral_daemon.base.text import within
from corral_daemon.local.workspace.git import config, folders
from corral_daemon.local.workspace.git.config import Setting

# Settings whose value is a file that git only reads.
NAMING_FILES = (
    *("core.excludesfile", "core.attributesfile", "commit.template", "blame.ignorerevsfile"),
    *("gpg.*.allowedsignersfile", "mailmap.file", "diff.orderfile"),
)
_MAX_INCLUDES = 64
_HOOKS = """
    applypatch-msg pre-applypatch post-applypatch pre-commit pre-merge-commit prepare-commit-msg
    commit-msg post-commit pre-rebase post-checkout post-merge pre-push pre-receive update
    proc-receive post-receive post-update reference-transaction push-to-checkout pre-auto-gc
    post-rewrite sendemail-validate fsmonitor-watchman post-index-change
"""


class UserConfig(NamedTuple):
    """Where the user's git finds the settings that hold for every repository."""

    home: str
    folder: str
    files: tuple[str, ...]


def user_config(variables: Mapping[str, str], home: str) -> UserConfig:
    folder = os.path.join(variables.get("XDG_CONFIG_HOME") or f"{home}/.config", "git")
    files = ["/etc/gitconfig", f"{folder}/config", f"{home}/.gitconfig"]
    files += (variables.get(name, "") for name in ("GIT_CONFIG_SYSTEM", "GIT_CONFIG_GLOBAL"))
    return UserConfig(home, folder, tuple(filter(os.path.isabs, files)))


def expanded(value: str, folder: str, home: str) -> str:
    return os.path.join(folder, home + value[1:] if value.startswith("~/") else value)


def with_includes(
    files: list[str], home: str, read: Callable[[str], str] = folders.read_text
) -> tuple[list[str], list[Setting]]:
    """Every file, present or absent, and all their settings. Each condition is taken to hold."""
    files, settings = files.copy(), []
    for path in files:
        for setting in config.read(read(path)):
            settings.append(setting)
            if setting.key in ("include.path", "includeif.*.path") and setting.value:
                included = expanded(setting.value, os.path.dirname(path), home)
                if included not in files and len(files) < _MAX_INCLUDES:
                    files.append(included)
    return files, settings


def programs(settings: list[Setting], tree: str, home: str) -> Iterator[str]:
    """Those that the settings name, for the working tree `tree`."""
    for value in filter(None, config.values(settings, "core.hookspath")):
        yield from hooks(expanded(value, tree, home), tree)
    for value in config.values(settings, "core.fsmonitor"):
        if "/" in value:
            yield expanded(value.split()[0], tree, home)


def hooks(folder: str, tree: str) -> Iterator[str]:
    if within(tree, os.path.realpath(folder)):
        yield from (f"{folder}/{name}" for name in _HOOKS.split())
        return
    # Husky's hooks only run their namesakes in the folder above.
    yield os.path.dirname(folder.rstrip("/")) if folder.rstrip("/").endswith(".husky/_") else folder
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        yield from (entry.path for entry in entries if entry.is_symlink())


def route(path: str) -> Iterator[str]:
    """The file that `path` leads to, and each link on the way."""
    at, todo, links = "/", path.split("/")[::-1], 0
    while todo and links <= 40:
        folder, at = at, os.path.normpath(os.path.join(at, todo.pop()))
        with contextlib.suppress(OSError, ValueError):
            target, links = os.readlink(at), links + 1
            yield at
            todo += target.split("/")[::-1]
            at = "/" if target.startswith("/") else folder
    yield at

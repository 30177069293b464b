"""Paths as a profile writes them, and what they are relative to."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

from corral_daemon.base.spelling import path_mistake


@dataclass(frozen=True)
class PathContext:
    workspace: str
    variables: Mapping[str, str]  # The client's, where $HOME and the like may have been changed.
    own: tuple[str, ...]  # The running daemon's socket and scratch folder.
    account_homes: tuple[str, ...]  # The daemon's own $HOME, and the account's.

    @property
    def home(self) -> str:
        named = self.variables.get("HOME", "")
        return os.path.normpath(named if os.path.isabs(named) else self.account_homes[0])

    @property
    def homes(self) -> list[str]:
        """Changing $HOME must not uncover the account's real credentials."""
        return list(dict.fromkeys([self.home, *self.account_homes]))


def unexpanded(text: str) -> str | None:
    """Why `text` looks like more than a path. Taken as it stands, it would protect nothing."""
    if any(mark in text for mark in "*?[{$") or (text[:1] == "~" and text[:2] not in ("~", "~/")):
        return f"{text!r}: patterns and variables are not expanded"
    if text != text.strip() or "\\" in text:
        return f"{text!r} has a backslash, or a space at one end"
    return path_mistake(text)


def absolute(text: str, workspace: str, home: str) -> str:
    """A path as a profile writes it. Links and `..` are left for the caller to resolve."""
    path = home + text[1:] if text == "~" or text.startswith("~/") else text
    return os.path.join(workspace, path).rstrip("/") or "/"

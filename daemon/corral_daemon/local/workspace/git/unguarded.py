"""Judges the config of a git folder that commands write directly, such as one that they made.

`git init` and `git clone` must work, so the config cannot be refused. It keeps the settings that
are only data and those that the user had put there, and loses the others.
"""

import os
import re

from corral_daemon.base.text import within
from corral_daemon.local.workspace.git import config
from corral_daemon.local.workspace.git.config import Refused, Setting

# Beside those that the commit grant allows. None of these names a program, whatever its value.
_DATA = re.compile(
    r"""core\.(repositoryformatversion|bare|logallrefupdates|symlinks|precomposeunicode|longpaths
        |sparsecheckout(cone)?|sharedrepository|abbrev|compression|whitespace|untrackedcache)
    | extensions\.(objectformat|refstorage|worktreeconfig|relativeworktrees|partialclone)
    | (advice|color|feature|index|pack|status)\..* | gc\.auto(detach|packlimit)? | maintenance\.auto
    | remote\.\*\.(mirror|promisor|partialclonefilter|push) | submodule\.(\*\.)?(active|branch)
    | receive\.deny(nonfastforwards|currentbranch|deletes) | rerere\.enabled
    | uploadpack\.allow[a-z1]+ | user\.useconfigonly | log\.(date|decorate)""",
    re.VERBOSE,
)
_URL = re.compile(r"(remote\.\*\.(push)?url|submodule\.\*\.url|branch\.\*\.(push)?remote)")
_SWITCHED_OFF = re.compile(r"(commit|tag)\.gpgsign|core\.fsmonitor")


def _is_data(setting: Setting, git_folder: str, root: str) -> bool:
    key, value = setting.key, setting.value
    if _URL.fullmatch(key) or key == "remote.pushdefault":
        # `helper::address` runs a program.
        return not re.match(r"-|[\w.+-]*::", value) and value.isprintable()
    if _SWITCHED_OFF.fullmatch(key):
        return value.lower() in ("false", "no", "off", "0")
    if key == "core.hookspath":
        return value == "/dev/null"
    if key == "core.worktree":  # The user's `git checkout` would write there.
        return within(os.path.realpath(os.path.join(git_folder, value)), root)
    return bool(_DATA.fullmatch(key)) or config.is_listed(setting)


def cleaned(text: str, users: str, git_folder: str, root: str) -> tuple[str, list[str]]:
    """`text` as it may stay, and the settings that it has lost. `users` is what it replaced."""
    old = config.read(users)
    known = {(setting.name, setting.raw) for setting in old}
    try:
        new, lost = config.parse(config.normalize(text)), []
    except Refused:
        new, lost = old or config.read(text), ["a line that is not valid"]
    kept = []
    for setting in new:
        if (setting.name, setting.raw) in known or _is_data(setting, git_folder, root):
            kept.append(setting)
        else:
            lost.append(setting.name)
    if not lost:
        return text, []
    replaced = set(lost) - {setting.name for setting in kept}
    kept += (setting for setting in old if setting.name in replaced)
    return _written(kept), list(dict.fromkeys(lost))


def _written(settings: list[Setting]) -> str:
    lines, last = [], None
    for setting in settings:
        header, _, key = setting.name.rpartition(".")
        if header != last:
            section, dot, subsection = header.partition(".")
            quoted = subsection.replace("\\", "\\\\").replace('"', '\\"')
            lines.append(f'[{section} "{quoted}"]' if dot else f"[{section}]")
            last = header
        lines.append(f"\t{key}" if setting.raw is None else f"\t{key} ={setting.raw}")
    return "".join(f"{line}\n" for line in lines)

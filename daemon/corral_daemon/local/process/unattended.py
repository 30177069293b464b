"""The variables that keep a command from waiting for a person who is not there.

Programs choose an editor, a pager or a locale by a chain of settings, in which the first that is
set wins: GIT_EDITOR, core.editor, VISUAL, EDITOR. Setting the first link would stop every hang, but
would also beat a script's own `EDITOR=x git commit`. So Corral sets only the last link, and takes
away the earlier ones that the user keeps for their own terminal.
"""

import re
from collections.abc import Mapping

from corral_daemon.local.workspace.git import folders, programs
from corral_daemon.policy.profile import Profile

_EARLIER_LINKS = {
    *("VISUAL", "GIT_EDITOR", "GIT_SEQUENCE_EDITOR", "GH_EDITOR", "HGEDITOR", "SVN_EDITOR"),
    *("KUBE_EDITOR", "PSQL_EDITOR", "GIT_PAGER", "GH_PAGER", "MANPAGER", "SYSTEMD_PAGER"),
    *("PSQL_PAGER", "BAT_PAGER", "DELTA_PAGER", "GIT_ASKPASS", "SSH_ASKPASS"),
    "SSH_ASKPASS_REQUIRE",
}
_LAST_LINKS = {"EDITOR": "true", "PAGER": "cat", "GIT_TERMINAL_PROMPT": "0"}
_EDITORS = {"EDITOR", "VISUAL", *(name for name in _EARLIER_LINKS if name.endswith("EDITOR"))}
# Nobody keeps one of these for their own terminal.
_SCRIPTED = re.compile(r"\.\.?/|(sed|awk|perl|cat|cp|mv|echo|printf|tee|head|tail|sort|false)( |$)")
_NEXT_PAGER = 'eval "${PAGER:-cat}"'
# With no terminal these prompts fail by themselves, or read the answer that a script pipes in.
_ON_A_TERMINAL = {
    "SSH_ASKPASS": "false",
    "SSH_ASKPASS_REQUIRE": "force",
    "PIP_NO_INPUT": "1",
    "GH_PAGER": f"sh -c '{_NEXT_PAGER}'",  # It is the only way past the pager in gh's settings.
}
# A link in git's config cannot be taken away, so it is replaced by one that defers to the next.
# Git appends "$@" to an editor, which the `#` comments out.
_GIT_EDITORS = {
    "core.editor": r'eval "${VISUAL:-${EDITOR:-true}}" \"\$@\" #',
    "sequence.editor": r'eval "$(git var GIT_EDITOR)" \"\$@\" #',
    "core.askpass": "",
}
_GIT_PAGER = re.compile(r"core\.pager|pager\.[\w-]+")
_GIT_BOOLEAN = re.compile(r"(?i)true|false|yes|no|on|off|\d*")

# Full-screen programs need a real TERM. REPLs would then redraw and indent what is typed.
_PLAIN_TERMINAL = {"PYTHON_BASIC_REPL": "1", "NODE_NO_READLINE": "1"}
_ENGLISH = re.compile(r"(C|POSIX|en)\b.*|en_.*|")


def is_switched_off(name: str) -> bool:
    return name in _EARLIER_LINKS or name in _LAST_LINKS


def switch_off_prompts(variables: dict[str, str], profile: Profile, *, tty: bool) -> None:
    """A variable that `env.pass` names is the user's choice for commands too, and stays."""
    chosen = {name: variables[name] for name in profile.passed_variables if name in variables}
    for name in _EDITORS.intersection(variables):
        if _is_scripted(variables[name], profile.workspace):
            chosen[name] = variables[name]
    for name in _EARLIER_LINKS.intersection(variables):
        del variables[name]
    variables |= _LAST_LINKS
    if tty:
        variables |= _ON_A_TERMINAL
    elif "DISPLAY" in variables or "WAYLAND_DISPLAY" in variables:  # ssh would open a window.
        variables["SSH_ASKPASS"] = "false"
    variables |= chosen


def _is_scripted(editor: str, workspace: str) -> bool:
    """As in `GIT_SEQUENCE_EDITOR='sed -i 2d' corral run -- git rebase -i`."""
    return bool(_SCRIPTED.match(editor)) or f"{workspace}/" in editor


def switch_off_git_prompts(
    variables: dict[str, str], given: Mapping[str, str], profile: Profile, *, tty: bool
) -> None:
    """Only for what the user's config sets, so that a script's own `git config` works as ever."""
    home = given.get("HOME", "")
    files = list(programs.user_config(given, home).files)
    if profile.repository:
        files.append(f"{profile.repository.folder}/config")
    replaced = {}
    for setting in programs.with_includes(files, home, _read_if_relevant)[1]:
        name = setting.name
        if name in _GIT_EDITORS:
            replaced[name] = _GIT_EDITORS[name]
        elif tty and _GIT_PAGER.fullmatch(name) and not _GIT_BOOLEAN.fullmatch(setting.value):
            replaced[name] = _NEXT_PAGER
    if replaced:
        # `git -c` adds to this variable, and the later setting wins.
        settings = [f"'{name}={value}'" for name, value in replaced.items()]
        settings.append(variables.get("GIT_CONFIG_PARAMETERS", ""))
        variables["GIT_CONFIG_PARAMETERS"] = " ".join(settings).rstrip()


def _read_if_relevant(path: str) -> str:
    """Each new session waits for this, and few configs need to be parsed."""
    text = folders.read_text(path)
    lower = text.lower()
    return text if any(word in lower for word in ("editor", "pager", "askpass", "include")) else ""


def ask_for_plain_text(variables: dict[str, str], *, tty: bool) -> None:
    """For a model. With no terminal there is no colour unless a script forces it."""
    variables.pop("COLORTERM", None)
    variables["TERM"] = "xterm-256color" if tty else "dumb"
    if tty:
        for name, value in _PLAIN_TERMINAL.items():
            variables.setdefault(name, value)
        if "FORCE_COLOR" not in variables and "CLICOLOR_FORCE" not in variables:
            variables.setdefault("NO_COLOR", "1")
    if not variables.get("LANG"):
        variables["LANG"] = "C.UTF-8"
    # Denials are inferred from English messages. This changes nothing else about a locale.
    names = ("LANGUAGE", "LC_ALL", "LC_MESSAGES", "LANG")
    if not all(_ENGLISH.fullmatch(variables.get(name, "")) for name in names):
        variables["LANGUAGE"] = "en"

"""Checks refs, and the state of a rebase, `am`, a series of picks or a bisection. No I/O.

The user's own git must be able to continue what a command began, so that state is in the real git
folder. But it holds commands to run, the name of a merge program, options for other git commands
and refs to write. Each of those is held to what git itself would have put there.
"""

import re

from corral_daemon.local.workspace.git import config
from corral_daemon.local.workspace.git.config import Refused

_ID = r"(?:[0-9a-f]{64}|[0-9a-f]{40})"
# The rules of git-check-ref-format(1).
_PART = r"(?!\.)(?:(?!\.\.|@\{)[^\0- \x7f~^:?*[\\/])++(?<!\.lock)"
_BRANCH = rf"{_PART}(?:/{_PART})*+(?<!\.)"
_REF = rf"refs/{_BRANCH}"
_STRATEGY = r"ort|recursive|resolve|octopus|ours|subtree"
_STRATEGY_OPTION = (
    r"ours|theirs|patience|histogram|ignore-(?:space-change|all-space|space-at-eol|cr-at-eol)"
    r"|(?:no-)?renormalize|no-renames|(?:find-renames|rename-threshold)(?:=[\d.]+%?)?"
    r"|diff-algorithm=\w+|subtree(?:=[\w./-]+)?"
)
_APPLY_OPTION = (
    r"-q|-[Cp]\d+|--reject|--ignore-whitespace|--ignore-space-change|--whitespace=[\w-]+"
    r"|--(?:directory|exclude|include)=[^'\0\n]+"
)

# Git writes to whatever a symbolic ref names. And it passes over a git folder with a bad HEAD, to
# take the working tree for a bare repository, whose config a command wrote.
_A_REF = rf"(?:{_ID}|ref: {_REF})\n?", "it names neither an object nor a ref"
_FORMATS = {
    # With reftable, these two are fixed, and only keep older gits away.
    "head": (rf"ref: refs/heads/\.invalid\n|{_A_REF[0]}", _A_REF[1]),
    "refs/heads": ("this repository uses the reftable format\n", "it is not git's own"),
    "packed-refs": (
        rf"(?:# pack-refs with:[ a-z-]*\n)?(?:{_ID} {_REF}\n(?:\^{_ID}\n)?)*+",
        "it is not a valid list of refs",
    ),
    "reftable/tables.list": (r"(?:0x[\w-]+\.ref\n)*+", "it is not a valid list of tables"),
    "merge_autostash": (rf"{_ID}\n?", "it does not name an object"),
    "auto_merge": (rf"{_ID}\n?", "it does not name an object"),
    "merge_head": (rf"(?:{_ID}\n?)*+", "it is not a list of commits"),
    # A trailer's value can end up in a shell command, through the setting trailer.*.command.
    "trailer": (r"[^\0$`;&|()\\]*", "it has a character that a shell would act on"),
    "bisect_start": (rf"(?!-){_BRANCH}\n?", "it names neither a branch nor a commit"),
    "head-name": (rf"(?:{_REF}|detached HEAD)\n?", "it does not name a branch"),
    "refs-to-delete": (rf"(?:{_REF}\n)*+", "it is not a list of refs"),
    "update-refs": (rf"(?:{_REF}\n{_ID}\n{_ID}\n)*+", "it is not a list of refs"),
    "strategy": (
        rf"(?:{_STRATEGY})?\n?",
        "the user's git would run a merge strategy that is not git's own",
    ),
    "strategy_opts": (
        rf"""(?: ?["']?(?:--)?(?:{_STRATEGY_OPTION})["']?(?=\s|\Z))*+\n?""",
        "it has an option that git's own merge strategies do not take",
    ),
    "apply-opt": (
        rf"(?: ?'(?:{_APPLY_OPTION})')*+\n?",
        "it has an option that `git am` would not have passed on",
    ),
}

_HARMLESS_STEP = re.compile(
    r"[ \t\r]*+(?:[^a-z]|\Z|(?:pick|revert|edit|reword|fixup|squash|break|label|reset|merge|drop"
    r"|noop|update-ref|[perfsbltmdu])(?:[ \t\r]|\Z))"
)
# To git this is a step that does nothing, and the rest of the line describes it.
_MARK = "Corral runs this only in its sandbox: "
_DISARMED = re.compile(rf"(?m)^d(?:rop)? \S+ (?:# )?{_MARK}")


def check(name: str, text: str) -> None:
    """`name` is in lower case, and is relative to its git folder."""
    if name == "sequencer/opts":
        _check_options(text)
        return
    key = name.partition("/")[2] if name.startswith("rebase-") else name
    pattern, fault = _FORMATS.get(key, _A_REF)
    if not re.fullmatch(pattern, text):
        raise Refused(fault)


def _check_options(text: str) -> None:
    formats = {"options.strategy": "strategy", "options.strategy-option": "strategy_opts"}
    for setting in config.parse(config.normalize(text)):
        if setting.name in formats:
            pattern, fault = _FORMATS[formats[setting.name]]
            if not re.fullmatch(pattern, setting.value):
                raise Refused(fault)


def disarm(todo: str, real: str) -> str:
    """A todo list as the user's git may have it. An `exec` that the `real` one has is their own."""
    if "\0" in todo:
        raise Refused("it holds a NUL")
    trusted = set(real.split("\n"))
    return "\n".join(
        line if line in trusted or _HARMLESS_STEP.match(line) else f"drop HEAD {_MARK}{line}"
        for line in todo.split("\n")
    )


def rearm(todo: str) -> str:
    """A todo list as a command wrote it."""
    return _DISARMED.sub("", todo)

"""Programs and builtins that run another command, and how to find that command.

A rule that forbids `rm` must also hold for `sudo env X=1 timeout 5 rm`. Where the inner command
begins depends on which options of each wrapper take a value, so those are listed here.
"""

import shlex
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from corral_daemon.policy.rules.words import Dynamic, is_harmless

SHELLS = ("bash", "sh", "dash", "zsh", "ksh", "mksh", "ash", "rbash", "fish", "csh", "tcsh")
_STANDARD_INPUT = ("-", "/dev/stdin", "/dev/fd/0", "/proc/self/fd/0")


class Inner(NamedTuple):
    position: int  # Of its first word among the wrapper's.
    command: Sequence[str] | str  # Words, or a script.


class Unwrapped(NamedTuple):
    inner: Sequence[Inner] = ()
    certain: bool = True  # Nothing runs but the wrapper and `inner`.
    runs_input: bool = False  # It takes a script from standard input.
    needs_rule: bool = True  # False if rules for the inner commands are enough to allow it.


class _Usage(NamedTuple):
    short: str = ""  # The options that take a value.
    long: str = ""
    operands: int = 0  # How many come before the command.
    attached: str = ""  # Short options whose value is optional.


def _is_literal(words: Sequence[str]) -> bool:
    return Dynamic not in map(type, words)


def _options(words: Sequence[str], usage: _Usage) -> tuple[dict[str, str], int]:
    """The leading options, read as getopt does, and the position of the command after them."""
    options = {}
    at = 1
    while at < len(words) and words[at].startswith("-"):
        word = words[at]
        at += 1
        if word == "--":
            break
        if word.startswith("--"):
            name, has_value, value = word[2:].partition("=")
            full = [option for option in usage.long.split() if option.startswith(name)]
            if full:
                name = name if name in full else full[0]
                if not has_value and at < len(words):
                    value, at = words[at], at + 1
            options[name] = value
            continue
        for end, letter in enumerate(word[1:], 2):
            options[letter] = ""
            if letter in usage.short or letter in usage.attached:
                options[letter] = word[end:]
                if letter in usage.short and end == len(word) and at < len(words):
                    options[letter], at = words[at], at + 1
                break
    return options, at + usage.operands


def _rest(words: Sequence[str], at: int, *, certain: bool = True) -> Unwrapped:
    inner = [Inner(at, words[at:])] if at < len(words) else []
    return Unwrapped(inner, certain and _is_literal(words[:at]))


def _ordinary(usage: _Usage, words: Sequence[str]) -> Unwrapped:
    return _rest(words, _options(words, usage)[1])


def _or_shell(usage: _Usage, words: Sequence[str]) -> Unwrapped:
    """With no command, these start a shell."""
    found = _ordinary(usage, words)
    return found if found.inner else Unwrapped(certain=False, runs_input=True)


def _after_assignments(words: Sequence[str], at: int) -> Unwrapped:
    certain = True
    while at < len(words) and "=" in words[at]:
        certain &= is_harmless(words[at].partition("=")[0])
        at += 1
    return _rest(words, at, certain=certain)


def _env(words: Sequence[str]) -> Unwrapped:
    options, at = _options(words, _Usage("uCSa", "unset chdir split-string argv0"))
    split = options.get("S") or options.get("split-string")
    if split:
        script = f"env {split} {shlex.join(words[at:])}"
        return Unwrapped([Inner(len(words), script)], certain=False)
    return _after_assignments(words, at)


def _sudo(words: Sequence[str]) -> Unwrapped:
    long = "user group host prompt role type close-from chdir chroot command-timeout other-user"
    options, at = _options(words, _Usage("aCcDgpRrTtUu", long))
    found = _after_assignments(words, at)
    if options.keys() & {"s", "i", "shell", "login"}:
        return found._replace(certain=False, runs_input=not found.inner)
    return found


def _command(words: Sequence[str]) -> Unwrapped:
    options, at = _options(words, _Usage())
    return Unwrapped() if options.keys() & {"v", "V"} else _rest(words, at)


def _with_placeholder(words: Sequence[str], placeholder: str) -> list[str]:
    return [Dynamic(word) if placeholder in word else word for word in words]


def _xargs(words: Sequence[str]) -> Unwrapped:
    long = "arg-file delimiter max-args max-procs max-chars process-slot-var"
    options, at = _options(words, _Usage("adEILnPs", long, attached="eil"))
    command = list(words[at:]) or ["echo"]
    for name, value in options.items():
        if name in ("I", "i") or (len(name) > 1 and "replace".startswith(name)):
            command = _with_placeholder(command, value or "{}")
    certain = _is_literal(words[:at]) and "process-slot-var" not in options
    return Unwrapped([Inner(at, [*command, Dynamic("...")])], certain)


def _find(words: Sequence[str]) -> Unwrapped:
    inner = []
    start = 0
    certain = _is_literal(words)
    for at, word in enumerate([*words, ";"]):
        if word in ("-exec", "-execdir", "-ok", "-okdir"):
            # After `-name -exec` the real one is still to come.
            certain &= not start
            start = at + 1 if start in (0, at) else start
        elif start and (word == ";" or (word == "+" and words[at - 1] == "{}")):
            inner.append(Inner(start, _with_placeholder(words[start:at], "{}")))
            start = 0
    return Unwrapped(inner, certain)


def _shell(words: Sequence[str]) -> Unwrapped:
    letters = ""
    certain = words[0].rpartition("/")[2] in ("bash", "sh", "dash", "zsh")
    at = 1
    while at < len(words) and words[at].startswith(("-", "+")):
        word = words[at]
        at += 1
        if word in ("-", "--"):
            break
        if word.startswith("--"):
            certain &= word in ("--login", "--noprofile", "--norc", "--version", "--help")
            at += word in ("--rcfile", "--init-file")
            continue
        letters += word[1:]
        values = words[at : at + word.count("o") + word.count("O")]
        certain &= set(values) <= {"pipefail", "errexit", "nounset", "xtrace"}
        at += len(values)
    certain &= set(letters) <= set("celnouvx") and _is_literal(words[: at + 1])
    if "c" in letters:
        inner = [Inner(at, words[at])] if at < len(words) else []
        return Unwrapped(inner, certain, needs_rule=not inner)
    if "--version" in words[1:at] or "--help" in words[1:at]:
        return Unwrapped(certain=certain)
    if "s" in letters or at >= len(words) or words[at] in _STANDARD_INPUT:
        return Unwrapped(certain=False, runs_input=True)
    return Unwrapped(certain=certain)


def _source(words: Sequence[str]) -> Unwrapped:
    runs_input = any(word in _STANDARD_INPUT for word in words[1:3])
    return Unwrapped(certain=_is_literal(words[:2]) and not runs_input, runs_input=runs_input)


def _joined(usage: _Usage, words: Sequence[str]) -> Unwrapped:
    at = _options(words, usage)[1]
    return Unwrapped([Inner(len(words), " ".join(words[at:]))], certain=False)


def _script_option(words: Sequence[str]) -> Unwrapped:
    """su and its like take a script with -c, before or after their operands."""
    for at, word in enumerate(words[1:], 1):
        if word.startswith("--command="):
            return Unwrapped([Inner(at, word.partition("=")[2])], certain=False)
        if word == "--command" or (word[:1] == "-" and word[1:2] != "-" and word[-1] == "c"):
            return Unwrapped([Inner(at + 1, "".join(words[at + 1 : at + 2]))], certain=False)
        if word == "--":
            return _rest(words, at + 1, certain=False)
    return Unwrapped(certain=False, runs_input=True)


def _flock(words: Sequence[str]) -> Unwrapped:
    at = _options(words, _Usage("wE", "wait timeout conflict-exit-code", 1))[1]
    if at < len(words) and words[at] in ("-c", "--command"):
        return _script_option(words)
    return _rest(words, at)


def _trap(words: Sequence[str]) -> Unwrapped:
    at = _options(words, _Usage())[1]
    return Unwrapped([Inner(at, script) for script in words[at : at + 1]], certain=False)


def _alias(words: Sequence[str]) -> Unwrapped:
    inner = [Inner(at, word.partition("=")[2]) for at, word in enumerate(words) if "=" in word]
    return Unwrapped(inner, certain=False)


def _export(words: Sequence[str]) -> Unwrapped:
    """An expansion can split into more assignments, and an array's items are expanded again."""
    certain = _is_literal(words) and all(
        is_harmless(word.partition("=")[0]) and "=(" not in word for word in words[1:]
    )
    return Unwrapped(certain=certain, needs_rule=len(words) == 1)


def _printf(words: Sequence[str]) -> Unwrapped:
    assigns = len(words) > 1 and words[1].startswith("-v")
    return Unwrapped(certain=_is_literal(words[:2]) and not assigns)


def _test(words: Sequence[str]) -> Unwrapped:
    """`-v` evaluates a subscript, and any expansion could turn into `-v`."""
    return Unwrapped(certain=_is_literal(words) and "-v" not in words)


def _set(words: Sequence[str]) -> Unwrapped:
    usual = all(w == "pipefail" or not w.strip("-+euxo") for w in words[1:])
    return Unwrapped(certain=usual)


def _wait(words: Sequence[str]) -> Unwrapped:
    return Unwrapped(certain=all(word.isdigit() for word in words[1:]))


_Unwrap = Callable[[Sequence[str]], Unwrapped]
_ORDINARY = {
    "builtin": _Usage(),
    "busybox": _Usage(),
    "chrt": _Usage("TPD", "sched-runtime sched-period sched-deadline", 1),
    "exec": _Usage("a"),
    "ionice": _Usage("cnpPu", "class classdata pid pgid uid"),
    "nice": _Usage("n", "adjustment"),
    "noglob": _Usage(),
    "nohup": _Usage(),
    "setsid": _Usage(),
    "stdbuf": _Usage("ioe", "input output error"),
    "strace": _Usage("abeEIoOpPsSuUX", "output trace attach user env string-limit"),
    "taskset": _Usage(operands=1),
    "time": _Usage("fo", "format output"),
    "timeout": _Usage("ks", "kill-after signal", 1),
    "xvfb-run": _Usage("efnpsw", "error-file auth-file server-num server-args wait"),
}
_OR_SHELL = {
    "chroot": _Usage("", "userspec groups", 1),
    "doas": _Usage("aCu"),
    "fakeroot": _Usage("lisb", "lib faked fd-base"),
    "nsenter": _Usage("tSGW", "target setuid setgid", attached="muinpCUTrw"),
    "pkexec": _Usage("u", "user"),
    "unshare": _Usage("RwSG", "root wd setuid setgid map-user map-group propagation setgroups"),
}

# Those whose whole purpose is to run something else.
WRAPPERS: dict[str, _Unwrap] = {
    **{name: partial(_ordinary, usage) for name, usage in _ORDINARY.items()},
    **{name: partial(_or_shell, usage) for name, usage in _OR_SHELL.items()},
    **dict.fromkeys(("su", "runuser", "script"), _script_option),
    "alias": _alias,
    "command": _command,
    "env": _env,
    "eval": partial(_joined, _Usage()),
    "flock": _flock,
    "sudo": _sudo,
    "trap": _trap,
    "watch": partial(_joined, _Usage("nq", "interval equexit", attached="d")),
    "xargs": _xargs,
}

# These builtins assign to variables that they are given by name, or change what a name runs.
_OPAQUE = (
    "bind compgen complete declare enable fc getopts hash jobs let local mapfile read readarray "
    "readonly setopt shopt typeset unset"
)

UNWRAP: dict[str, _Unwrap] = {
    **WRAPPERS,
    **dict.fromkeys(SHELLS, _shell),
    **dict.fromkeys(_OPAQUE.split(), lambda _: Unwrapped(certain=False)),
    ".": _source,
    "[": _test,
    "cd": lambda _: Unwrapped(needs_rule=False),
    "export": _export,
    "find": _find,
    "printf": _printf,
    "set": _set,
    "source": _source,
    "test": _test,
    "wait": _wait,
}

"""Names the secret variables and files that a failed command may have needed.

No program reports that a variable was missing in any one way. So the evidence is its name in the
script or the output, or else a failure to log in by a program that the variable is named after.
"""

import os
import re
from collections.abc import Iterable, Iterator

from corral_daemon.base.text import within
from corral_daemon.local.sandbox.copies import secrets_in_files
from corral_daemon.local.sandbox.paths import ResolvedPaths
from corral_daemon.policy.denial import Denial
from corral_daemon.policy.protected import SETTINGS, STAND_INS
from corral_daemon.policy.secrets.names import words_of

_WORD = re.compile(r"\w+")
_LOGIN_FAILURE = re.compile(
    r"(?i)\b40[13]\b|unauthori[sz]ed|authenticat|credential|\bauth\b|\blog(ged)? ?in\b|password"
    r"|api.?key|\btoken\b|publickey|needauth"
)
# Any program may have loaded a `.env` file, so for files only a plain refusal is evidence.
_REFUSED_LOGIN = re.compile(
    r"(?i)\b(E|HTTP |error:? |status(?: code)?:? )401\b|\b401,? \(?unauthori[sz]ed|ENEEDAUTH"
    r"|authentication ?(failed|required|error)|access denied for user"
    r"|\b(invalid|incorrect|bad) (x-)?(api.?key|credentials|authentication)"
)
_LOADS_NO_ENV_FILE = re.compile(r"fatal: Authentication|\bE401\b|ENEEDAUTH")  # Git and npm.
# As in `.npmrc`, `.gradle/gradle.properties` and `.config/pip/pip.conf`.
_TOOL_IN_PATH = re.compile(r".*/\.(?:config/)?(\w+?)(?:rc|config)?(?:[/.]|\Z)")
# Programs whose variables or settings begin with another word.
_PROGRAMS = {
    "GITHUB": ("gh",),
    "GITLAB": ("glab",),
    "PGPASSWORD": ("psql", "pg_dump"),
    "NPM": ("npx", "pnpm", "yarn"),
    "M2": ("mvn", "mvnw"),
    "GRADLE": ("gradlew",),
    "PYPI": ("twine",),
    "HF": ("huggingface", "huggingface_hub"),
    "OP": ("op",),
    "TF": ("terraform",),
}
_MOST = 3


def needed_secrets(withheld: Iterable[str], script: str, output: str) -> Iterator[Denial]:
    words = {*_WORD.findall(script), *_WORD.findall(output)}
    names = sorted(withheld)
    found = [name for name in names if name in words]
    why = "the command or its output names it"
    if not found and _LOGIN_FAILURE.search(output):
        lower = set(map(str.lower, words))
        found = [name for name in names if not lower.isdisjoint(_programs_of(name))]
        why = "the command may have failed to log in"
    for name in found[:_MOST]:
        evidence = f"it is withheld as a secret, and {why}"
        yield Denial("env", name, evidence, {"env": {"pass": [name]}})


def needed_files(paths: ResolvedPaths, cwd: str, script: str, output: str) -> Iterator[Denial]:
    """The settings of a program that the script names, or else the `.env` files above `cwd`."""
    if not _REFUSED_LOGIN.search(output):
        return
    words = set(_WORD.findall(script))
    settings, env_files = [], []
    for path in paths.copies:
        origin, tool = paths.read_only.get(path), _TOOL_IN_PATH.match(path)
        if origin == STAND_INS and within(cwd, os.path.dirname(path)):
            env_files.append(path)
        elif origin == SETTINGS and tool and not words.isdisjoint(_programs_of(tool[1])):
            settings.append(path)
    found = [path for path in settings if secrets_in_files([path])]
    if not (found or _LOADS_NO_ENV_FILE.search(output)):
        found = env_files
    for path in sorted(found, key=len, reverse=True)[:_MOST]:
        evidence = f"{paths.read_only[path]}, and the command failed to log in"
        yield Denial("read", path, evidence, {"files": {"read": [path]}})


def _programs_of(name: str) -> tuple[str, ...]:
    first, *_ = [*words_of(name), name]
    return first.lower(), *_PROGRAMS.get(first, ())

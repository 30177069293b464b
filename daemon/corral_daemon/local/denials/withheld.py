"""Names the secret variables that a failed command may have needed.

No program reports that a variable was missing in any one way. So the evidence is its name in the
script or the output, or else a failure to log in by a program that the variable is named after.
"""

import re
from collections.abc import Iterable, Iterator

from corral_daemon.policy.denial import Denial
from corral_daemon.policy.secrets.names import words_of

_WORD = re.compile(r"\w+")
_LOGIN_FAILURE = re.compile(
    r"(?i)\b40[13]\b|unauthori[sz]ed|authenticat|credential|\bauth\b|\blog(ged)? ?in\b|password"
    r"|api.?key|\btoken\b|publickey|needauth"
)
# Programs whose variables begin with another word.
_PROGRAMS = {
    "GITHUB": ("gh",),
    "GITLAB": ("glab",),
    "PGPASSWORD": ("psql", "pg_dump"),
    "NPM": ("pnpm", "yarn"),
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


def _programs_of(name: str) -> tuple[str, ...]:
    first, *_ = [*words_of(name), name]
    return first.lower(), *_PROGRAMS.get(first, ())

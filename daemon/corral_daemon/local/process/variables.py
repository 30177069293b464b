"""The variables that commands start with."""

import functools
import os
import re
from collections.abc import Mapping
from fnmatch import fnmatchcase

from corral_daemon.local.workspace import caches
from corral_daemon.policy.profile import Profile

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SECRET_WORDS = {"KEY", "KEYS", "PASS", "PAT", "AUTH", "CREDENTIAL", "CREDENTIALS", "CREDS"}
# These also count at the end of a word, as in PGPASSWORD.
_SECRET_ENDINGS = (
    *("TOKEN", "SECRET", "SECRETS", "PASSWORD", "PASSWORDS", "PASSWD", "PASSPHRASE"),
    *("APIKEY", "ACCESSKEY", "SECRETKEY", "PRIVATEKEY", "SSHPASS"),
)
_NOT_SECRET = re.compile(r"GIT_CONFIG_KEY_\d+")
# The host's proxy cannot be reached from a sandbox, and its URL may hold a password.
_PROXY = re.compile(
    r"(?i)(npm_config_|yarn_|cargo_|global_agent_)?(https?|ftp|wss?|socks5?|grpc|rsync|all|no)_proxy"
    r"|npm_config_(no)?proxy|(pip|yarn)_proxy"
)

# Nobody is there to press a key.
_UNATTENDED = {
    **dict.fromkeys(("PAGER", "GIT_PAGER", "GH_PAGER", "MANPAGER", "SYSTEMD_PAGER"), "cat"),
    **dict.fromkeys(("EDITOR", "VISUAL", "GIT_EDITOR", "GIT_SEQUENCE_EDITOR"), "true"),
    "GIT_TERMINAL_PROMPT": "0",
    "GIT_ASKPASS": "",
    "SSH_ASKPASS": "false",
    "SSH_ASKPASS_REQUIRE": "force",
    "PIP_NO_INPUT": "1",
}
# Models are trained on output like this.
PLAIN = {
    "NO_COLOR": "1",
    "TERM": "dumb",
    "COLORTERM": "",
    **dict.fromkeys(("LANG", "LC_CTYPE", "LC_ALL"), "C.UTF-8"),
}
# Full-screen programs need a real TERM. REPLs would then redraw and indent what is typed.
PLAIN_TERMINAL = PLAIN | {
    "TERM": "xterm-256color",
    "PYTHON_BASIC_REPL": "1",
    "NODE_NO_READLINE": "1",
}


@functools.lru_cache(maxsize=1024)
def names_a_secret(name: str) -> bool:
    if _NOT_SECRET.fullmatch(name):
        return False
    return name.endswith("_PWD") or any(
        word in _SECRET_WORDS or word.endswith(_SECRET_ENDINGS)
        for word in map(str.upper, _WORD.findall(name))
    )


def without_secrets(variables: Mapping[str, str], profile: Profile) -> dict[str, str]:
    return {
        name: value
        for name, value in variables.items()
        if (
            not (profile.confined and names_a_secret(name))
            or _among(name, profile.passed_variables)
        )
        and not _among(name, profile.dropped_variables)
    }


def _among(name: str, patterns: tuple[str, ...]) -> bool:
    return bool(patterns) and any(fnmatchcase(name, pattern) for pattern in patterns)


def _without_rerere(settings: str) -> dict[str, str]:
    """The grant does not cover rerere's records, and git dies if it cannot write them."""
    count = int(settings) if re.fullmatch(r"[0-9]{1,9}", settings) else 0
    return {
        "GIT_CONFIG_COUNT": str(count + 1),
        f"GIT_CONFIG_KEY_{count}": "rerere.enabled",
        f"GIT_CONFIG_VALUE_{count}": "false",
    }


def for_profile(variables: Mapping[str, str], profile: Profile) -> dict[str, str]:
    result = without_secrets(variables, profile) | _UNATTENDED
    if profile.confined:
        result = {name: value for name, value in result.items() if not _PROXY.fullmatch(name)}
        temporary_cache = f"/tmp/corral-cache-{variables.get('CORRAL_SESSION_ID', '')}"
        result["CORRAL_SANDBOX"] = profile.name
        result |= caches.redirect(variables, profile.cache or temporary_cache)
        for name in ("TMPDIR", "TMP", "TEMP"):  # A launch sets TMPDIR, which is the cell's.
            result.pop(name, None)
        if profile.git_commit:
            result |= _without_rerere(result.get("GIT_CONFIG_COUNT", ""))
        if os.geteuid() == 0:
            # Root's tar restores owners, and fails without the capability to.
            result["TAR_OPTIONS"] = f"--no-same-owner {variables.get('TAR_OPTIONS', '')}".strip()
    return result

"""The variables that commands start with, and the shell that runs their scripts."""

import functools
import os
import re
import shutil
from collections.abc import Mapping
from fnmatch import fnmatchcase

from corral_daemon.base import limits
from corral_daemon.base.text import within_any
from corral_daemon.executor.process import ExecPlan
from corral_daemon.local.home import mirror
from corral_daemon.local.process import unattended
from corral_daemon.local.workspace.git.names import SETTINGS_UNDER_THE_GRANT
from corral_daemon.policy.profile import Profile
from corral_daemon.policy.secrets.values import URL_USER, is_secret
from corral_native.cell import pack_strings

_KNOWN_SHELLS = ("bash", "zsh", "sh", "dash")
# Login files may print anything, so a mark shows where the listing begins.
_LOGIN_MARK = "corral-login-snapshot"
LOGIN_SCRIPT = f"printf '\\0{_LOGIN_MARK}\\0'; exec /usr/bin/env -0"
_OF_THE_SESSION = ("CORRAL_SESSION_ID", "CORRAL_VERSION")
_SET_BY_EVERY_SHELL = ("_", "SHLVL", "PWD", "OLDPWD")

# With one of these missing, a package manager would quietly turn to the public registry.
_REGISTRY = re.compile(r"(?i).*(INDEX|REGISTRY|MIRROR|CHANNEL|GOPROXY|FIND_LINKS).*")
# The host's proxy cannot be reached from a sandbox, and its URL may hold a password.
_PROXY = re.compile(
    r"(?i)(npm_config_|yarn_|cargo_|global_agent_)?(https?|ftp|wss?|socks5?|grpc|rsync|all|no)_proxy"
    r"|npm_config_(no)?proxy|(pip|yarn)_proxy"
)

_Kind = tuple[Profile, bool, bool, bool, bool]  # The arguments of `Variables._for`.


class Variables:
    """One environment's. They are worked out once for each profile and kind of command."""

    def __init__(self, given: Mapping[str, str]) -> None:
        self._given = given
        self._login: dict[str, str] | None = None  # What login files change. Never written to disk.
        self._made: dict[_Kind, dict[str, str]] = {}
        self._packed: dict[_Kind, bytes] = {}

    def packed(self, plan: ExecPlan, profile: Profile) -> bytes:
        """As a keeper takes them."""
        key = (profile, plan.for_model, plan.login, plan.tty, plan.tty and plan.relayed)
        if not plan.inherit_env:
            return _pack(plan.env or {})
        if plan.session_env is not None:
            own = {name: self._given[name] for name in _OF_THE_SESSION if name in self._given}
            others = Variables({**plan.session_env, **own})
            return others.packed(plan._replace(session_env=None), profile)
        script = plan.argv[-1] if plan.argv else ""
        real = ("~/" in script or "HOME" in script) and mirror.real_home_for(script, profile)
        if real:
            home = {"HOME": real} | dict(profile.set_variables)
            return _pack({**self._for(*key), **home, **(plan.env or {})})
        if plan.env:
            return _pack({**self._for(*key), **plan.env})
        packed = self._packed.get(key)
        if packed is None:
            if len(self._packed) > limits.VIEWS:
                self._packed.clear()
            packed = self._packed[key] = _pack(self._for(*key))
        return packed

    def _for(
        self, profile: Profile, for_model: bool, login: bool, tty: bool, attended: bool
    ) -> dict[str, str]:
        key = (profile, for_model, login, tty, attended)
        if key in self._made:
            return self._made[key]
        given = {**self._given, **self._login} if login and self._login else self._given
        made = _for_profile(given, profile)
        for name in ("PWD", "CORRAL_TOOL_CALL_ID"):  # These are each command's own.
            made.pop(name, None)
        if not attended:
            unattended.switch_off_prompts(made, profile, tty=tty)
        if for_model:
            unattended.ask_for_plain_text(made, tty=tty)
        made |= dict(profile.set_variables)
        if not attended:
            unattended.switch_off_git_prompts(made, given, profile, tty=tty)
        if len(self._made) > limits.VIEWS:
            self._made.clear()
        self._made[key] = made
        return made

    @property
    def knows_login(self) -> bool:
        return self._login is not None

    def learn_login(self, output: bytes, given: bytes, profile: Profile) -> bool:
        """Keep what a run of `LOGIN_SCRIPT` changed in `given`. False if it printed no listing."""
        _, mark, listing = os.fsdecode(output).partition(f"\0{_LOGIN_MARK}\0")
        if not mark:
            return False
        before, after = (
            dict(entry.split("=", 1) for entry in each.split("\0") if "=" in entry)
            for each in (os.fsdecode(given), listing)
        )
        self._login = {
            name: value
            for name, value in _without_secrets(after, profile).items()
            if before.get(name) != value and name not in _SET_BY_EVERY_SHELL
        }
        self._made.clear()
        self._packed.clear()
        return True


def _pack(variables: Mapping[str, str]) -> bytes:
    return pack_strings(f"{name}={value}" for name, value in variables.items())


@functools.lru_cache(maxsize=64)
def find_shell(wanted: str, users_shell: str) -> str:
    """Only the name of `wanted` counts: a model cannot pass off its own program as a shell."""
    name, users_name = os.path.basename(wanted), os.path.basename(users_shell)
    is_known = users_name in _KNOWN_SHELLS and os.path.isabs(users_shell)
    if is_known and name in ("", users_name) and os.access(users_shell, os.X_OK):
        return users_shell
    name = name or "bash"
    if name not in _KNOWN_SHELLS:
        return "/bin/sh"
    return shutil.which(name, path="/bin:/usr/bin:/usr/local/bin") or "/bin/sh"


def _is_withheld(name: str, value: str, profile: Profile) -> bool:
    return (
        profile.confined and not _among(name, profile.passed_variables) and is_secret(name, value)
    )


def _is_dropped(name: str, profile: Profile) -> bool:
    return _among(name.upper(), tuple(map(str.upper, profile.dropped_variables)))


def _without_secrets(variables: Mapping[str, str], profile: Profile) -> dict[str, str]:
    kept = {}
    for name, value in variables.items():
        if _is_dropped(name, profile):
            continue
        if _is_withheld(name, value, profile):
            if not _REGISTRY.fullmatch(name):
                continue
            value = URL_USER.sub(r"\g<host>", value)
            if is_secret(name, value):
                continue
        kept[name] = value
    return kept


def withheld_names(variables: Mapping[str, str], profile: Profile) -> list[str]:
    """The secrets that a grant would give to commands."""
    settled = {*dict(profile.set_variables), *(each.env for each in profile.proxy_credentials)}
    return [
        name
        for name, value in variables.items()
        if _is_withheld(name, value, profile)
        and not (name in settled or _is_dropped(name, profile) or _PROXY.fullmatch(name))
    ]


def _among(name: str, patterns: tuple[str, ...]) -> bool:
    return bool(patterns) and any(fnmatchcase(name, pattern) for pattern in patterns)


def _with_git_settings(count_so_far: str) -> dict[str, str]:
    """They go after those that the user has set in the same way."""
    first = int(count_so_far) if re.fullmatch(r"[0-9]{1,9}", count_so_far) else 0
    added = {"GIT_CONFIG_COUNT": str(first + len(SETTINGS_UNDER_THE_GRANT))}
    for number, (key, value) in enumerate(SETTINGS_UNDER_THE_GRANT.items(), first):
        added |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
    return added


def _is_writable(folder: str, profile: Profile) -> bool:
    writable = [rule.path for rule in profile.write]
    return os.path.isabs(folder) and within_any(os.path.realpath(folder), writable)


def _for_profile(variables: Mapping[str, str], profile: Profile) -> dict[str, str]:
    result = _without_secrets(variables, profile)
    if profile.confined:
        result = {name: value for name, value in result.items() if not _PROXY.fullmatch(name)}
        temporary_cache = f"/tmp/corral-cache-{variables.get('CORRAL_SESSION_ID', '')}"
        result["CORRAL_SANDBOX"] = profile.name
        result |= mirror.redirect(result, profile, temporary_cache)
        for name in ("TMPDIR", "TMP", "TEMP"):  # A launch sets TMPDIR, which is the cell's.
            if name in result and not _is_writable(result[name], profile):
                del result[name]
        if "SSH_CLIENT" in result and result.get("SHLVL", "0") == "0":
            # Bash would take itself for the shell that sshd starts, and fail to read ~/.bashrc.
            result["SHLVL"] = "1"
        if profile.git_commit:
            result |= _with_git_settings(result.get("GIT_CONFIG_COUNT", ""))
        if os.geteuid() == 0:
            # Root's tar restores owners, and fails without the capability to.
            result["TAR_OPTIONS"] = f"--no-same-owner {variables.get('TAR_OPTIONS', '')}".strip()
    return result

"""The built-in profiles that confine a whole agent, as in `corral run --profile claude -- claude`.

An agent keeps its history in the same folder as its settings and hooks, and replaces files there by
renaming. So that folder cannot be opened in part. Instead the confined agent gets a folder of its
own for each workspace, with copies of the user's settings, and its unconfined self never reads it.
"""

import glob
import hashlib
import itertools
import json
import os
import re
import secrets
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from corral_daemon.base.config import read_text
from corral_daemon.base.errors import Refusal
from corral_daemon.base.text import convert, within
from corral_daemon.policy.paths import PathContext
from corral_daemon.policy.profile import ProfileTable
from corral_daemon.policy.secrets.values import is_secret, looks_random, shaped_secrets, stand_in


class Key(NamedTuple):
    variable: str
    url: str
    url_variable: str = ""  # Names a gateway to use instead.


class Agent(NamedTuple):
    keys: tuple[Key, ...]  # The first is the one to ask for if none is set.
    folder: str  # Of the user's settings, in the home.
    moved_by: tuple[str, str]  # A variable that moves it, and where it then lies beneath that.
    copied: tuple[str, ...]  # The settings come first.
    own: tuple[str, ...] = ()  # Further variables that lead to the confined agent's folder.
    variables: Mapping[str, str] = {}
    hosts: tuple[str, ...] = ()


_ANTHROPIC = Key("ANTHROPIC_API_KEY", "https://api.anthropic.com", "ANTHROPIC_BASE_URL")
_OPENAI = Key("OPENAI_API_KEY", "https://api.openai.com", "OPENAI_BASE_URL")
_GOOGLE = Key(
    "GEMINI_API_KEY", "https://generativelanguage.googleapis.com", "GOOGLE_GEMINI_BASE_URL"
)
AGENTS = {
    "claude": Agent(
        (
            _ANTHROPIC,
            _ANTHROPIC._replace(variable="ANTHROPIC_AUTH_TOKEN"),
            _ANTHROPIC._replace(variable="CLAUDE_CODE_OAUTH_TOKEN"),
        ),
        ".claude",
        ("CLAUDE_CONFIG_DIR", ""),
        ("settings.json", "CLAUDE.md"),
        variables={"CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1", "IS_SANDBOX": "1"},
    ),
    "codex": Agent(
        (_OPENAI, _OPENAI._replace(variable="CODEX_API_KEY")),
        ".codex",
        ("CODEX_HOME", ""),
        ("config.toml", "AGENTS.md"),
    ),
    "opencode": Agent(
        (
            _ANTHROPIC,
            _OPENAI,
            _GOOGLE,
            Key("GOOGLE_GENERATIVE_AI_API_KEY", _GOOGLE.url),
            Key("OPENROUTER_API_KEY", "https://openrouter.ai"),
            Key("OPENCODE_API_KEY", "https://opencode.ai"),
        ),
        ".config/opencode",
        ("XDG_CONFIG_HOME", "opencode"),
        ("opencode.json", "AGENTS.md"),
        own=("XDG_DATA_HOME", "XDG_STATE_HOME"),
        variables={"OPENCODE_DISABLE_AUTOUPDATE": "1"},
        hosts=("models.dev:443",),
    ),
    "gemini": Agent(
        (_GOOGLE, _GOOGLE._replace(variable="GOOGLE_API_KEY")),
        ".gemini",
        ("GEMINI_CLI_HOME", ".gemini"),
        ("settings.json", "GEMINI.md"),
        variables={"GEMINI_SANDBOX": "false"},
    ),
}
# Settings whose values only say where a secret is.
_REFERENCE = re.compile(r"\$\w+|\$\{\w+\}|\{env:\w+\}")
_LOCAL_TOOLS = [
    "Bash",
    "Monitor",
    "Read",
    "Write",
    "Edit",
    "NotebookEdit",
    "Glob",
    "Grep",
    "LSP",
    "Workflow",
]
# A string, which stays, or else a comment or a last comma, which some agents allow.
_JSON_EXTRAS = re.compile(r'("(?:[^"\\]|\\.)*")|//.*|/\*(?s:.*?)\*/|,(?=(?:\s|//.*\n)*+[]}])')
_NAMES_A_VARIABLE = ("env_key", "bearer_token_env_var", "env_http_headers")


def table(name: str, where: PathContext, *, to_run: bool) -> ProfileTable:
    agent, variables = AGENTS[name], where.variables
    moving, beneath = agent.moved_by
    moved = variables.get(moving, "")
    users = os.path.join(moved, beneath) if moved[:1] == "/" else f"{where.home}/{agent.folder}"
    settings = _settings(os.path.join(users, agent.copied[0]))
    own = _own_folder(name, where)
    if to_run:
        try:
            _fill(name, own, users, settings, variables)
        except OSError as error:
            raise Refusal("invalid_profile", f"{name}: cannot prepare {own}: {error}") from None

    keys = list(_keys(name, settings, variables))
    keys = [key for key in keys if variables.get(key.variable)] or keys[:1]
    hosts = list(agent.hosts)
    if not keys:  # A provider that takes none, such as a model on this machine.
        hosts.append(_host(str(_find(_provider(settings), "base_url")), name))
    made = {
        "files": {
            # Naming the inner folder lifts the protection that its name may have.
            "write": list(dict.fromkeys([own, os.path.join(own, beneath).rstrip("/")])),
            "read_only": _settings_in_workspace(users, agent, where),
        },
        "network": {"allow": hosts},
        "env": {"set": {**dict.fromkeys((moving, *agent.own), own), **agent.variables}},
        "credentials": [{"env": key.variable, "hosts": [_host(key.url, name)]} for key in keys],
    }
    return convert(made, ProfileTable)


def _settings_in_workspace(users: str, agent: Agent, where: PathContext) -> list[str]:
    """The user's folder may have been moved there, or link into it, as with a dotfiles project."""
    entries = [
        os.path.join(users, entry)
        for pattern in ("*", "*/*")
        for entry in glob.glob(pattern, root_dir=users, include_hidden=True)
    ]
    # Claude Code also has a file beside its folder.
    paths = [users, f"{users}.json", os.path.join(users, agent.copied[0])]
    real = {os.path.realpath(path) for path in (*paths, *filter(os.path.islink, entries))}
    inside = (path for path in real - {where.workspace} if within(path, where.workspace))
    return sorted(filter(os.path.exists, inside))


def _own_folder(name: str, where: PathContext) -> str:
    data = where.variables.get("XDG_DATA_HOME", "")
    data = os.path.realpath(data if data[:1] == "/" else f"{where.home}/.local/share")
    digest = hashlib.sha256(os.fsencode(where.workspace)).hexdigest()[:16]
    return f"{data}/corral/agents/{name}/{digest}"


def _keys(name: str, settings: dict[str, Any], variables: Mapping[str, str]) -> Iterator[Key]:
    """Each with the address that the user's own settings or variables send it to."""
    chosen = _provider(settings)
    if variable := _find(chosen, "env_key"):
        yield Key(str(variable), str(_find(chosen, "base_url") or _OPENAI.url))
        return
    gateway = _find(chosen, "base_url")
    if gateway and not _find(chosen, "requires_openai_auth"):
        return
    for key in AGENTS[name].keys:
        provider = key.variable.partition("_")[0].lower()
        url = (
            gateway
            or _find(settings, "env", key.url_variable)
            or _find(settings, f"{provider}_base_url")
            or _find(settings, "provider", provider, "options", "baseURL")
            or variables.get(key.url_variable)
        )
        yield key._replace(url=str(url or key.url))


def _provider(settings: dict[str, Any]) -> Any:
    """The entry that Codex's settings choose."""
    return _find(settings, "model_providers", str(settings.get("model_provider")))


def _find(table: Any, *names: str) -> Any:
    for name in names:
        table = table.get(name) if isinstance(table, dict) else None
    return table


def _host(url: str, name: str) -> str:
    with suppress(ValueError):
        parts = urlsplit(url)
        if host := parts.hostname:
            port = parts.port or (80 if parts.scheme == "http" else 443)
            return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    raise Refusal("invalid_profile", f"{name}: the address of the model's API is not a URL")


def _settings(path: str) -> dict[str, Any]:
    text = read_text(path) or read_text(f"{path}c") or ""  # As opencode.jsonc.
    if not path.endswith(".toml"):
        text = _JSON_EXTRAS.sub(lambda found: found[1] or "", text)
    try:
        found = tomllib.loads(text) if path.endswith(".toml") else json.loads(text.strip() or "{}")
    except ValueError as error:
        raise Refusal("invalid_profile", f"{path}: {error}") from None
    return found if isinstance(found, dict) else {}


def _without_secrets(value: Any, name: str = "") -> Any:
    """None in place of a secret."""
    if name in _NAMES_A_VARIABLE:
        return value
    if isinstance(value, dict):
        kept = {key: _without_secrets(each, key) for key, each in value.items()}
        return {key: each for key, each in kept.items() if each is not None}
    if isinstance(value, list):
        items = []
        for before, each in itertools.pairwise(["", *value]):
            if isinstance(each, str):
                # A key may have no shape of its own, and be known by the `--api-key` before it.
                is_option_value = str(before).startswith("-") and looks_random(each)
                items.append(_masked(each, str(before) if is_option_value else name))
            else:
                items.append(_without_secrets(each, name))
        return items
    if not isinstance(value, str):
        return value
    if name == "command":
        return _masked(value, name)
    return None if _is_secret(name, value) else value


def _is_secret(name: str, value: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", name.lstrip("-")).upper()
    return not _REFERENCE.fullmatch(value) and is_secret(words, value)


def _masked(text: str, name: str) -> str:
    """For a hook, a rule or an argument. Dropping one would break the file, or lift the rule."""
    if not _is_secret(name, text):
        return text
    if _is_secret(name, ""):
        return stand_in(text)
    for start, end in sorted(shaped_secrets(text), reverse=True) or [(0, len(text))]:
        if any(map(str.isalnum, text[start:end])):  # It is no wildcard.
            text = text[:start] + stand_in(text[start:end]) + text[end:]
    return text


def _confined_settings(name: str, users: dict[str, Any]) -> str:
    """No sandbox can start inside this one, and Corral's daemon is out of reach."""
    settings = _without_secrets(users)
    for servers in ("mcp_servers", "mcpServers", "mcp"):
        if _find(settings, servers, "corral"):
            del settings[servers]["corral"]
    if name == "codex":
        import tomlkit

        settings.pop("default_permissions", None)
        settings["features"] = (_find(settings, "features") or {}) | {"daemon_auto_start": False}
        return tomlkit.dumps(settings | {"sandbox_mode": "danger-full-access"})
    settings.pop("sandbox", None)
    if "mcp__corral" in (_find(settings, "permissions", "allow") or ()):
        # `corral setup` has turned off whole tools, which the agent needs here.
        permissions, hooks = settings["permissions"], _find(settings, "hooks", "PreToolUse") or []
        permissions["deny"] = [r for r in permissions.get("deny", ()) if r not in _LOCAL_TOOLS]
        hooks[:] = [hook for hook in hooks if "tools of mcp__corral" not in json.dumps(hook)]
    return json.dumps(settings, indent=2)


def _fill(
    name: str, own: str, users: str, settings: dict[str, Any], variables: Mapping[str, str]
) -> None:
    """A copy is made again only after the user has edited the real file."""
    agent = AGENTS[name]
    inner = os.path.join(own, agent.moved_by[1]).rstrip("/")
    os.makedirs(inner, 0o700, exist_ok=True)
    # Commands write here, so no link is followed.
    folder = os.open(inner, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        for file in agent.copied:
            real = os.path.join(users, file)
            edited = max(_changed_at(os.path.realpath(each)) for each in (real, f"{real}c"))
            if _changed_at(file, folder) <= max(edited, 0):
                is_settings = file == agent.copied[0]
                text = _confined_settings(name, settings) if is_settings else read_text(real)
                if text is not None:
                    _put(folder, file, text)
        if name == "claude" and _changed_at(".claude.json", folder) < 0:
            _put(folder, ".claude.json", '{"hasCompletedOnboarding": true}')
        key = variables.get("CODEX_API_KEY") or variables.get("OPENAI_API_KEY")
        if name == "codex" and key:  # With its default provider, it takes the key from a login.
            _put(folder, "auth.json", json.dumps({"OPENAI_API_KEY": stand_in(key.strip())}))
    finally:
        os.close(folder)


def _changed_at(path: str, folder: int | None = None) -> int:
    try:
        return os.lstat(path, dir_fd=folder).st_ctime_ns
    except (FileNotFoundError, NotADirectoryError):
        return -1


def _put(folder: int, name: str, text: str) -> None:
    temporary = f".corral-{secrets.token_hex(8)}"
    descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
    with open(descriptor, "w", encoding="utf-8") as file:
        file.write(text)
    os.replace(temporary, name, src_dir_fd=folder, dst_dir_fd=folder)

"""Asks the user's own package managers where they download from.

A tool runs here with no sandbox, and its answer opens hosts. So nothing that a command can write
may have a say: not the workspace's `.npmrc`, and not the `pip` in its virtual environment. Tools
run in `/`, without the variables and the folders on PATH that lead to such a place.
"""

import ast
import contextlib
import glob
import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from xml.etree import ElementTree

from corral_daemon.base.config import read_text
from corral_daemon.base.text import within_any

_TOOL_SECONDS = 20
_URL = re.compile(r"https?://[^\s'\"<>(),|]+")
# No tool may download itself, leave a log, or wrap the lines of its help.
_QUIET = {
    "GOTOOLCHAIN": "local",
    "COREPACK_ENABLE_NETWORK": "0",
    "RUSTUP_AUTO_INSTALL": "0",
    "npm_config_cache": os.devnull,
    "npm_config_update_notifier": "false",
    "COLUMNS": "1000",
}

_default_indexes: dict[str | None, list[str]] = {}  # By program.


class Tools:
    def __init__(self, variables: Mapping[str, str], writable: Iterable[str]) -> None:
        self._writable = list(writable)
        self.variables = {
            name: value
            for name, value in variables.items()
            if not any(map(self._is_writable, re.findall(r"(?:^|[\s:=,])(/[^\s:,]*)", value)))
            and not (value.startswith("/") and self._is_writable(value))
        }
        folders = filter(os.path.isabs, variables.get("PATH", os.defpath).split(":"))
        self.variables["PATH"] = ":".join(f for f in folders if not self._is_writable(f))
        self.home = self.variables.get("HOME") or os.path.expanduser("~")
        self.config = self.variables.get("XDG_CONFIG_HOME") or f"{self.home}/.config"

    def _is_writable(self, path: str) -> bool:
        spellings = os.path.normpath(path), os.path.realpath(path)
        return any(within_any(spelling, self._writable) for spelling in spellings)

    def find(self, name: str) -> str | None:
        path = shutil.which(name, path=self.variables["PATH"])
        return path if path and not self._is_writable(path) else None

    def ask(self, name: str, *arguments: str) -> str | None:
        """What it prints. None if it is not installed, or fails."""
        program = self.find(name)
        if program:
            with contextlib.suppress(OSError, subprocess.SubprocessError):
                return subprocess.check_output(
                    [program, *arguments],
                    cwd="/",
                    env=self.variables | _QUIET,
                    stdin=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    timeout=_TOOL_SECONDS,
                ).decode(errors="replace")
        return None

    def read(self, path: str) -> str:
        return "" if self._is_writable(path) else read_text(path) or ""

    def named(self, pattern: str) -> list[str]:
        """The URLs in the variables whose names match."""
        return _urls([v for name, v in self.variables.items() if re.fullmatch(pattern, name)])


def _urls(value: Any) -> list[str]:
    """All that a setting holds, at any depth."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return [url for each in value for url in _urls(each)]
    return _URL.findall(value) if isinstance(value, str) else []


def pypi(tools: Tools) -> list[str]:
    """A tool's default index counts only if neither pip nor uv is set to a mirror."""
    main = tools.named("UV_INDEX_URL|UV_DEFAULT_INDEX")
    extra = tools.named("UV_INDEX|UV_EXTRA_INDEX_URL|UV_FIND_LINKS")
    usual = f"{tools.config}/uv/uv.toml"
    for path in (tools.variables.get("UV_CONFIG_FILE", usual), "/etc/uv/uv.toml"):
        file = tomllib.loads(tools.read(path))
        for table in (file, file.get("pip", {})):
            main += _urls(table.get("index-url"))
            extra += _urls([table.get("extra-index-url"), table.get("find-links")])
        for index in file.get("index", ()):
            (main if index.get("default") else extra).extend(_urls(index.get("url")))

    # Any pip reads the user's settings, so the daemon's own will do where the user has none.
    for pip in (["pip"], ["pip3"], ["python3", "-m", "pip"], [sys.executable, "-m", "pip"]):
        listing = tools.ask(*pip, "config", "list")
        if listing is not None:
            break
    lines = re.findall(r"(?m)^(\S+)=('.*'|\".*\")$", listing or "")
    settings = {key: ast.literal_eval(value) for key, value in lines}

    def setting(key: str) -> list[str]:
        found = (settings.get(f"{section}.{key}") for section in (":env:", "install", "global"))
        return _urls(next(filter(None, found), None))

    main += setting("index-url") or tools.named("PIP_INDEX_URL")
    extra += setting("extra-index-url") + setting("find-links")
    return (main or _default_index(tools, pip) or _default_index(tools, ["uv", "pip"])) + extra


def _default_index(tools: Tools, pip: list[str]) -> list[str]:
    """It is built in, so each program is asked only once. pip takes a second to print its help."""
    program = tools.find(pip[0])
    if not _default_indexes.get(program):
        usage = tools.ask(*pip, "install", "--help") or ""
        found = re.findall(r"(?s)--index-url <.*?default:?\s+<?(https?://[^\s>)]+)", usage)
        _default_indexes[program] = found[:1]
    return _default_indexes[program]


def npm(tools: Tools) -> list[str]:
    settings = json.loads(tools.ask("npm", "config", "list", "--json") or "{}")
    urls = _urls([value for key, value in settings.items() if re.fullmatch("(@.*:)?registry", key)])
    for name, key in (("pnpm", "registry"), ("yarn", "registry"), ("yarn", "npmRegistryServer")):
        urls += _urls(tools.ask(name, "config", "get", key))
    return urls


def cargo(tools: Tools) -> list[str]:
    home = tools.variables.get("CARGO_HOME") or f"{tools.home}/.cargo"
    file = tomllib.loads(tools.read(f"{home}/config") or tools.read(f"{home}/config.toml"))
    sources = file.get("source", {})
    urls = _urls([source.get("registry") for source in sources.values()])
    urls += _urls([registry.get("index") for registry in file.get("registries", {}).values()])
    urls += tools.named(r"CARGO_REGISTRIES_\w+_INDEX")
    program = (tools.ask("rustup", "which", "cargo") or "").strip() or tools.find("cargo")
    if program and "replace-with" not in sources.get("crates-io", {}):
        with open(program, "rb") as binary:  # No command of cargo's prints its default.
            default = re.search(rb"sparse\+(https://[a-z.]+/)", binary.read())
        urls += [default[1].decode()] if default else []
    return urls


def go(tools: Tools) -> list[str]:
    settings = json.loads(tools.ask("go", "env", "-json", "GOPROXY", "GOSUMDB") or "{}")
    proxies = [entry.strip() for entry in re.split("[,|]", settings.get("GOPROXY", ""))]
    # The checksum database is `name+key`, and then its URL if that is not the name.
    database = settings.get("GOSUMDB", "").split()[-1:]
    entries = [*proxies, *(entry if "://" in entry else entry.split("+")[0] for entry in database)]
    return _urls([e if "://" in e else f"https://{e}" for e in entries if "." in e or ":" in e])


def _repositories(xml: str, tag: str) -> Iterator[ElementTree.Element]:
    if xml.strip():
        found = ElementTree.fromstring(xml).iterfind(f".//{{*}}{tag}")
        yield from (each for each in found if each.findtext("{*}blocked") != "true")


def _in_archives(pattern: str, member: str) -> Iterator[bytes]:
    for path in glob.glob(pattern):
        with zipfile.ZipFile(path) as archive, contextlib.suppress(KeyError):
            yield archive.read(member)


def maven(tools: Tools) -> list[str]:
    def installation(name: str) -> str:
        program = tools.find(name)
        return os.path.dirname(os.path.dirname(os.path.realpath(program))) if program else ""

    def urls(elements: Iterable[ElementTree.Element]) -> list[str]:
        text = " ".join(element.findtext("{*}url", "") for element in elements)
        return _urls(re.sub(r"\$\{env\.(\w+)\}", lambda m: tools.variables.get(m[1], ""), text))

    mvn, gradle = installation("mvn"), installation("gradle")
    paths = [f"{tools.home}/.m2/settings.xml", *([f"{mvn}/conf/settings.xml"] if mvn else [])]
    files = list(map(tools.read, paths))
    mirrors = [mirror for xml in files for mirror in _repositories(xml, "mirror")]
    mirrored = {
        n.strip() for mirror in mirrors for n in mirror.findtext("{*}mirrorOf", "").split(",")
    }
    replaced = "!central" not in mirrored and mirrored & {"*", "external:*", "central"}
    if mvn and not replaced:  # The default is in the POM that every project inherits.
        jars = f"{glob.escape(mvn)}/lib/maven-model-builder*.jar"
        files += map(bytes.decode, _in_archives(jars, "org/apache/maven/model/pom-4.0.0.xml"))
    found = urls(mirrors)
    for tag in ("repository", "pluginRepository"):
        found += urls(each for xml in files for each in _repositories(xml, tag))

    home = tools.variables.get("GRADLE_USER_HOME") or f"{tools.home}/.gradle"
    for path in glob.glob("init.gradle*", root_dir=home) + glob.glob("init.d/*", root_dir=home):
        found += re.findall(
            r"\b(?:url|uri|maven)\b[\s=(]*['\"](http[^'\"]+)", tools.read(f"{home}/{path}")
        )
    if gradle and not found:
        jars = f"{glob.escape(gradle)}/lib/gradle-core-api-*.jar"
        for code in _in_archives(
            jars, "org/gradle/api/artifacts/ArtifactRepositoryContainer.class"
        ):
            found += map(bytes.decode, re.findall(rb"https://[\w.-]+/maven2/", code)[:1])
    return found


def conda(tools: Tools) -> list[str]:
    urls = []
    for command in (
        "micromamba config list --all",
        "mamba config list --all",
        "conda config --show",
    ):
        settings = json.loads(tools.ask(*command.split(), "--json") or "{}")
        alias = _channel_url(settings.get("channel_alias"))
        named = {
            **settings.get("custom_multichannels", {}),
            **settings.get("mirrored_channels", {}),
        }
        named.setdefault("defaults", settings.get("default_channels", []))
        for name in settings.get("channels") or ():
            for channel in map(_channel_url, named.get(name, [name])):
                base = _channel_url(settings.get("custom_channels", {}).get(channel)) or alias
                urls += _urls(channel if "://" in channel else f"{base}/{channel}")
        urls += _urls(alias)  # It serves any channel that a command names with `-c`.
    return urls


def _channel_url(channel: Any) -> str:
    """conda prints a channel as its parts, and mamba as text."""
    if isinstance(channel, dict):
        channel = "{scheme}://{location}/{name}".format_map(
            {k: v or "" for k, v in channel.items()}
        )
    return str(channel or "").rstrip("/")

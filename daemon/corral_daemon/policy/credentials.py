"""A profile's `[[credentials]]`: which requests the proxy may put a secret into.

An entry names a variable, and never holds its value, so a profile can be shown and logged.
"""

import re
from collections.abc import Collection
from fnmatch import fnmatchcase
from typing import NamedTuple
from urllib.parse import unquote

from corral_daemon.base.settings import Table
from corral_daemon.policy.hosts import HostRule

_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_METHODS = (
    *("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "QUERY"),
    *("PROPFIND", "PROPPATCH", "MKCOL", "COPY", "MOVE", "LOCK", "UNLOCK", "REPORT"),
)
# With these, some servers act on another method or path than the request's own.
_OVERRIDES = {
    *("x-http-method", "x-http-method-override", "x-method-override"),
    *("x-original-url", "x-rewrite-url"),
}
_METHOD_PARAMETER = re.compile(r"(^|[&;])_method=")
# A parent folder, a backslash, a control character, or an escape that was itself escaped.
_AMBIGUOUS_PATH = re.compile(r"/\.\.($|[/; ])|[\\\0-\x1f]|%(2e|2f|5c|25)", re.IGNORECASE)


class CredentialTable(Table, frozen=True):
    env: str
    hosts: tuple[str, ...]
    methods: tuple[str, ...] | None = None
    paths: tuple[str, ...] | None = None


class Credential(NamedTuple):
    env: str
    hosts: tuple[HostRule, ...]
    methods: tuple[str, ...]  # Empty for any, as is `paths`.
    paths: tuple[str, ...]
    origin: str

    @classmethod
    def parse(cls, table: CredentialTable, origin: str) -> "Credential":
        """Raises ValueError."""
        if not _VARIABLE.fullmatch(table.env):  # It is not quoted, as it may be the secret itself.
            raise ValueError("env must be a variable's name, with no `$`")
        for key in ("hosts", "methods", "paths"):
            if getattr(table, key) == ():
                raise ValueError(f"{key} is empty, so {table.env} would never be sent")
        hosts = tuple(HostRule.parse(text, origin) for text in table.hosts)
        for rule in hosts:
            if rule.host.startswith("*") and rule.host.count(".") < 2:
                raise ValueError(f"hosts: {rule} would send {table.env} to anyone's server")
        methods = tuple(method.upper() for method in table.methods or ())
        for method in methods:
            if method not in _METHODS:
                raise ValueError(f"methods: {method!r} is not one of {', '.join(_METHODS)}")
        for path in table.paths or ():
            if not re.fullmatch(r"/[^?#\s]*", path):
                raise ValueError(f"paths: {path!r} must begin with `/`, with no query or space")
        return cls(table.env, hosts, methods, table.paths or (), origin)

    def is_for(self, host: str, port: int) -> bool:
        return any(rule.matches(host, port) for rule in self.hosts)

    def objection(self, method: str, target: str, header_names: Collection[str]) -> str | None:
        """Why a request to one of its hosts may not carry it. The names are in lower case."""
        path, _, query = target.partition("?")
        if self.methods and method not in self.methods:
            return f"is only for the methods {', '.join(self.methods)}"
        if self.paths and not self._covers(path):
            return f"is only for the paths {', '.join(self.paths)}"
        overridden = _METHOD_PARAMETER.search(unquote(query)) or _OVERRIDES & {
            name.replace("_", "-") for name in header_names
        }
        if overridden and (self.methods or self.paths):
            return "is not for a request that overrides its own method or path"
        return None

    def _covers(self, path: str) -> bool:
        """An entry covers what lies beneath it too."""
        plain = unquote(path)
        if "#" in path or _AMBIGUOUS_PATH.search(plain):
            return False
        return any(
            fnmatchcase(plain, entry) or fnmatchcase(plain, f"{entry.removesuffix('/')}/*")
            for entry in map(unquote, self.paths)
        )

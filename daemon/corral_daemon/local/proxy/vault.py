"""The values of a profile's credentials, and the stand-ins that commands get in their place.

Whatever a command holds, it can print or send anywhere. So it holds a stand-in, and the proxy swaps
that for the value in the headers of a request, once it knows where the request is going.
"""

import base64
import contextlib
import functools
import os
import re
import ssl
from collections.abc import Callable
from typing import NamedTuple

import h11

from corral import paths
from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.base.text import within_any
from corral_daemon.local.proxy import certificates, roots
from corral_daemon.local.proxy.echoes import Echoes
from corral_daemon.local.proxy.errors import Withheld
from corral_daemon.local.workspace.git import programs
from corral_daemon.policy.credentials import Credential
from corral_daemon.policy.hosts import address_text, aliases
from corral_daemon.policy.paths import PathContext
from corral_daemon.policy.profile import Profile
from corral_daemon.policy.secrets.values import stand_in
from corral_native.cell import pack_strings

# A shorter one would turn up by chance in variables and answers, which would then be altered.
_SHORTEST = 8
# No server reads a credential from these, and many log them or show them to others.
_NEVER_IN = {b"host", b"origin", b"referer", b"user-agent", b"content-type", b"content-disposition"}
# A WebSocket's extensions compress it too.
_COMPRESSION = {b"accept-encoding", b"sec-websocket-extensions"}
# Git takes no token from a variable. Servers that check the user's name get it from the URL.
_GIT_HELPER = (
    '!f() { test "$1" = get || return 0; user=x-access-token; '
    "while IFS== read -r key value; do case $key in "
    "host) host=$value;; username) user=$value;; esac; done; "
    'case $host in %s) printf "username=%%s\\npassword=%%s\\n" "$user" "$%s";; esac; }; f'
)


class _Secret(NamedTuple):
    value: bytes
    stand_in: bytes


def _secret(name: str, text: str) -> _Secret:
    value = os.fsencode(text)
    if len(value) < _SHORTEST or re.search(rb"[\0-\x1f\x7f]", value):
        problem = f"has fewer than {_SHORTEST} characters, or a line break or control character"
        raise Refusal("invalid_profile", f"credentials: the value of {name} {problem}")
    return _Secret(value, os.fsencode(stand_in(text)))


def _git_helper(credential: Credential) -> str:
    """It matches the host itself, as git's own patterns cannot say "on any port"."""
    patterns = []
    for rule in credential.hosts:
        host = address_text(rule.host, None).replace("[", "\\[")
        patterns += [f"{host}:{rule.port or '*'}", *([host] if rule.port in (None, 443) else [])]
    return _GIT_HELPER % ("|".join(patterns), credential.env)


def _edited(header: bytes, edit: Callable[[bytes], bytes]) -> bytes:
    """Basic authentication is edited inside its base64."""
    scheme, _, encoded = header.partition(b" ")
    if scheme.lower() == b"basic":
        with contextlib.suppress(ValueError):
            plain = base64.b64decode(encoded.strip(), validate=True)
            if edit(plain) != plain:
                return b"%b %b" % (scheme, base64.b64encode(edit(plain)))
    return edit(header)


class Vault:
    """Making one reads and writes files, so it is done in a thread."""

    def __init__(self, profile: Profile, where: PathContext, folder: str | None) -> None:
        """`folder` is one that commands can read and cannot write."""
        given = {c.env: where.variables.get(c.env, "").strip() for c in profile.proxy_credentials}
        self._secrets = {name: _secret(name, text) for name, text in given.items() if text}
        self._credentials = [c for c in profile.proxy_credentials if given[c.env] and c.hosts]
        self.notices = [
            f"The profile has a credential in {name}, which is empty or not set where the session "
            "was started. Requests are sent without it."
            for name, text in given.items()
            if not text
        ]
        self._variables = {**where.variables, **dict(profile.set_variables)}
        self._trust: dict[str, str] = {}
        if folder and self._credentials:
            self._trust = certificates.write_bundles(self._variables, where.workspace, folder)
        # A command must not get to choose whom the proxy trusts with a secret.
        writable = [where.workspace, *(rule.path for rule in profile.write)]
        writable.append(os.path.realpath(paths.cache_folder()))
        named = filter(os.path.isabs, roots.named_bundles(where.variables).values())
        routes = [list(programs.route(path)) for path in named]
        self._bundles = [
            route[-1] for route in routes if not any(within_any(step, writable) for step in route)
        ]
        self._packed: dict[bytes, bytes] = {}
        self.context_for = functools.lru_cache(64)(certificates.authority().context_for)

    @functools.cached_property
    def echoes(self) -> Echoes:
        return Echoes(dict(self._secrets.values()))

    @functools.cached_property
    def verifying_context(self) -> ssl.SSLContext:
        return roots.verifying_context(self._bundles)

    def with_stand_ins(self, packed: bytes) -> bytes:
        """A command's variables, with no value left in any of them."""
        if packed not in self._packed:
            if len(self._packed) > limits.VIEWS:
                self._packed.clear()
            self._packed[packed] = self._with_stand_ins(packed)
        return self._packed[packed]

    def _with_stand_ins(self, packed: bytes) -> bytes:
        variables = {}
        for entry in packed.split(b"\0")[:-1]:
            key, _, value = entry.partition(b"=")
            hidden = self.echoes.hide(value) if self._secrets else value
            variables[os.fsdecode(key)] = os.fsdecode(hidden)
        variables |= {name: os.fsdecode(secret.stand_in) for name, secret in self._secrets.items()}
        for name, trusting in self._trust.items():
            if variables.get(name) in (None, self._variables.get(name)):  # Else it is the call's.
                variables[name] = trusting
        given = variables.get("GIT_CONFIG_COUNT", "")
        count = int(given) if re.fullmatch(r"[0-9]{1,9}", given) else 0
        for credential in self._credentials:
            variables[f"GIT_CONFIG_KEY_{count}"] = "credential.helper"
            variables[f"GIT_CONFIG_VALUE_{count}"] = _git_helper(credential)
            count += 1
            variables["GIT_CONFIG_COUNT"] = str(count)
        return pack_strings(f"{name}={value}" for name, value in variables.items())

    def _for(self, host: str, port: int) -> list[Credential]:
        names = aliases(host)
        return [c for c in self._credentials if any(c.is_for(name, port) for name in names)]

    def guards(self, host: str, port: int) -> bool:
        return bool(self._for(host, port))

    def sign(
        self, request: h11.Request, host: str, port: int, exposure: str | None
    ) -> tuple[h11.Request, set[str]]:
        """The request with values for its stand-ins, and their names. Raises Withheld.

        `exposure` says why this connection is not fit for a secret, if it is not.
        """
        headers = [(n, v) for n, v in request.headers.raw_items() if n.lower() not in _COMPRESSION]
        names = [name.decode() for name, _ in request.headers]
        method, target = request.method.decode(), request.target.decode("latin-1")
        used: set[str] = set()
        objections: dict[bytes, str] = {}
        # One stand-in may have several entries, of which any will do.
        for credential in self._for(host, port):
            secret = self._secrets[credential.env]
            signed = _swapped(headers, secret)
            if signed == headers:
                continue
            objection = exposure or credential.objection(method, target, names)
            if objection:
                objections[secret.stand_in] = f"the credential {credential.env} {objection}"
            else:
                headers = signed
                used.add(credential.env)
        for name in used:
            objections.pop(self._secrets[name].stand_in, None)
        for reason in objections.values():  # The server would only say that the token is wrong.
            raise Withheld(f"{method} to {address_text(host, port)} is refused: {reason}")
        headers.append((b"Accept-Encoding", b"identity"))
        return h11.Request(method=request.method, target=request.target, headers=headers), used


def _swapped(headers: list[tuple[bytes, bytes]], secret: _Secret) -> list[tuple[bytes, bytes]]:
    def swap(text: bytes) -> bytes:
        return text.replace(secret.stand_in, secret.value)

    return [(n, v if n.lower() in _NEVER_IN else _edited(v, swap)) for n, v in headers]

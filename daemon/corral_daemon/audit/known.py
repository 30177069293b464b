"""The secrets that the daemon holds apart from any session's variables. Each is by value."""

import functools
import os
from collections.abc import Mapping
from typing import Any

from corral_daemon.policy.secrets.values import secrets_in


@functools.cache
def of_daemon() -> dict[str, str]:
    """Such as the password of its upstream proxy."""
    return secrets_in(os.environ)


def of_servers(servers: Mapping[str, Any], variables: Mapping[str, str]) -> dict[str, str]:
    """`servers` are the tables of config.toml as they were written, so any may be malformed."""
    found: dict[str, str] = {}
    for server in servers.values():
        if not isinstance(server, dict):
            continue
        found |= secrets_in(_texts(server.get("env")))
        headers = _texts(server.get("http_headers"))
        for header, name in _texts(server.get("env_http_headers")).items():
            headers[header] = variables.get(name, "")
        for header, value in headers.items():
            if header.lower().endswith("authorization"):  # It begins with a scheme's name.
                found[value.strip().rpartition(" ")[2]] = header
            else:
                found |= dict.fromkeys(secrets_in({header.replace("-", "_"): value}), header)
        # These name variables that are secrets whatever they are called.
        for key, name in (_texts(server) | _texts(server.get("oauth"))).items():
            if key.endswith("_env_var"):
                found[variables.get(name, "").strip()] = name
    return found


def _texts(table: object) -> dict[str, str]:
    items = table.items() if isinstance(table, dict) else ()
    return {key: value for key, value in items if isinstance(value, str)}

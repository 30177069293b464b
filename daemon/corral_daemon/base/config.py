"""config.toml. Each section's own module checks its entries."""

import os
from typing import Any

from corral import paths
from corral_daemon.base.settings import Table
from corral_daemon.base.userfiles import Parsed, parse_toml


class NetworkConfig(Table, frozen=True):
    hosts: dict[str, str | list[str]] = {}


class Config(Table, frozen=True):
    network: NetworkConfig = NetworkConfig()
    mcp_servers: dict[str, Any] = {}
    extensions: dict[str, dict[str, Any]] = {}


_file = Parsed(lambda path, text: parse_toml(path, text, Config))


def path() -> str:
    return os.path.join(paths.config_folder(), "config.toml")


def load() -> Config:
    """The same object for as long as the file is unchanged."""
    return _file.load(path())

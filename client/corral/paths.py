"""Where Corral keeps things. The client and the daemon must agree on these."""

import os


def _xdg(variable: str, default: str) -> str:
    # The XDG specification says to ignore relative paths.
    value = os.environ.get(variable, "")
    return os.path.join(value if os.path.isabs(value) else os.path.expanduser(default), "corral")


def fallback_socket_folder() -> str:
    return f"/tmp/corral-{os.geteuid()}"


def socket_path() -> str:
    if named := os.environ.get("CORRAL_SOCKET"):
        return os.path.abspath(named)
    runtime = os.environ.get("XDG_RUNTIME_DIR", "")
    folder = os.path.join(runtime, "corral") if os.path.isabs(runtime) else fallback_socket_folder()
    return os.path.join(folder, "daemon.sock")


def config_folder() -> str:
    return _xdg("XDG_CONFIG_HOME", "~/.config")


def state_folder() -> str:
    return _xdg("XDG_STATE_HOME", "~/.local/state")


def cache_folder() -> str:
    return _xdg("XDG_CACHE_HOME", "~/.cache")

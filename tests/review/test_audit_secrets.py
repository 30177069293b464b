"""Secrets that are in no variable of the session, or are quoted, stay out of the log too."""

import shlex

from sandbox.tools import put

SERVERS = """
[mcp_servers.program]
command = "true"
env = { API_KEY = "hidden-in-env", MODE = "shown-mode" }

[mcp_servers.remote]
enabled = false
url = "http://127.0.0.1:9/mcp"
bearer_token_env_var = "DOCS"
http_headers = { Authorization = "Bearer hidden-in-header", Accept = "shown-type" }
env_http_headers = { X-Api-Key = "OTHER" }

[mcp_servers.malformed]
env = 1
http_headers = { Authorization = 2 }
"""


def test_the_daemons_the_servers_and_the_tools_secrets(start_daemon):
    daemon = start_daemon(DAEMON_TOKEN="hidden-in-daemon")
    put(daemon.config / "config.toml", SERVERS)
    put(daemon.home / ".npmrc", "//registry.example.org/:_authToken=hidden-in-npmrc\n")
    env = {name: value for name, value in daemon.env.items() if name != "DAEMON_TOKEN"}
    env |= {"DOCS": "hidden-bearer", "OTHER": "hidden-other", "A_PASSWORD": "hidden'$\"word"}
    places = ("in-env", "in-header", "in-daemon", "in-npmrc", "bearer", "other")
    words = [f"hidden-{place}" for place in places]
    words += [shlex.quote(env["A_PASSWORD"]), r'''"hidden'\$\"word"''', "shown-mode", "shown-type"]
    daemon.session(env=env).start("sh", "-c", f"true {' '.join(words)}")
    (attempt,) = daemon.records(type="attempt")
    script = attempt["command"][-1]
    assert "hidden" not in script and script.endswith("shown-mode shown-type")

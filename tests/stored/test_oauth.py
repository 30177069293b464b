"""The tokens of MCP servers, as format version 1 stored them."""

import contextlib
import sqlite3
from pathlib import Path

from corral_daemon.handlers.mcp.config import Login, OAuthTable, Remote
from corral_daemon.handlers.mcp.questions import Questions
from corral_daemon.handlers.mcp.sdk.oauth import Authorization


async def test_tokens_of_version_1(tmp_path, monkeypatch):
    """They are kept by the server's URL, whose port no test can count on. So nothing connects."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    (folder := tmp_path / "corral/oauth/v1").mkdir(parents=True)
    with contextlib.closing(sqlite3.connect(folder / "oauth.sqlite3")) as database:
        database.executescript(Path(__file__).with_name("oauth-v1.sql").read_text())
    login = Login(OAuthTable(), None, None, None)
    remote = Remote("http://127.0.0.1:38179/mcp", {}, login)
    tokens = await Authorization(remote, login, Questions("docs", None)).auth.get_tokens()
    assert (tokens.access_token, tokens.refresh_token) == ("access-1", "refresh-1")
    assert tokens.client.client_id == "registered"

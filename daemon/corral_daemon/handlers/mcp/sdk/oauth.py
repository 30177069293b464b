"""OAuth for a server with a URL. The SDK runs the flows, and Corral finds the user and the store.

The tokens lie in the state folder, which every profile closes to commands. The SDK locks a token
with a write to the store before it spends a refresh token. So daemons that share the store never
spend one twice, and a full disk fails the call before anything is lost.
"""

import os
import secrets
import shlex
import time
from typing import Any

import httpx2
import jwt
from cryptography.hazmat.primitives.asymmetric.ec import EllipticCurvePrivateKey
from cryptography.hazmat.primitives.asymmetric.rsa import RSAPrivateKey
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from mcp.client import oauth

from corral import paths
from corral_daemon.handlers.mcp.config import Login, Remote
from corral_daemon.handlers.mcp.questions import Questions
from corral_daemon.handlers.mcp.sdk.routing import Router

_FORMAT_VERSION = 1
_USER = "local"


def store_folder() -> str:
    return os.path.join(paths.state_folder(), "oauth", f"v{_FORMAT_VERSION}")


class _Store(oauth.FileOAuthStore):
    async def get(self, key: oauth.StoreKey) -> str | None:
        """A server that wants no login needs no store, and so no room on the disk."""
        return await super().get(key) if os.path.isdir(store_folder()) else None


class _Steps(oauth.OAuthSteps):
    """Notes the real address of the login page, as the user should see whose page that is."""

    url = ""

    async def start_authorization(self, *args: Any, **params: Any) -> oauth.PendingAuthorization:
        pending = await super().start_authorization(*args, **params)
        self.url = pending.url
        return pending


class Authorization:
    """For one connection, or one login."""

    def __init__(self, remote: Remote, login: Login, questions: Questions) -> None:
        self._remote = remote
        self._login = login
        self._questions = questions
        self._issuer = login.table.issuer
        self._steps = _Steps()
        self.auth = self._auth(self._settings)

    def _auth(self, settings: oauth.ServerSettingsLookup | None) -> oauth.UserAuth:
        app = oauth.OAuthApp(
            "Corral",
            store=_Store(store_folder(), encryption_key=None),
            authorization_handler=self._log_in if self._questions.can_ask else None,
            client_metadata_url=self._login.table.client_metadata_url,
            server_settings=settings,
            steps=self._steps,
            http_client_factory=lambda: httpx2.AsyncClient(transport=Router()),
        )
        return app.auth(self._remote.url, user_id=_USER, account=self._questions.server)

    async def _settings(self, context: oauth.AuthContext) -> oauth.ServerSettings:
        login, table = self._login, self._login.table
        client = None
        if table.client_id:
            if not self._issuer:  # The client has no secret, so the server may name the issuer.
                self._issuer = (await self._auth(None).discover()).authorization_server.issuer
            client = oauth.RegisteredClient(
                issuer=self._issuer,
                client_id=table.client_id,
                client_secret=login.secret if table.client_secret_env_var else None,
                assertion_provider=self._sign if table.private_key_env_var else None,
            )
        # A client that was registered beforehand has its address fixed.
        is_fixed = bool(client or table.client_metadata_url or table.callback_url)
        path = "callback" if is_fixed else "{issuer_hash}/callback"
        for_machines = table.grant == "client_credentials"
        return oauth.ServerSettings(
            client=client,
            issuer=table.issuer,
            resource=login.resource,
            scopes=login.scopes or () if for_machines else login.scopes,
            grant=oauth.client_credentials if for_machines else None,
            redirect_uri=table.callback_url or f"http://127.0.0.1:{table.callback_port}/{path}",
            allow_fixed_redirect_uri=is_fixed,
        )

    async def _sign(self, audience: str) -> str:
        """A client assertion (RFC 7523)."""
        client, now = self._login.table.client_id, int(time.time())
        key = load_pem_private_key((self._login.secret or "").encode(), None)
        if not isinstance(key, EllipticCurvePrivateKey | RSAPrivateKey):
            raise oauth.OAuthError("the private key must be for RSA or P-256")
        claims = {"iss": client, "sub": client, "aud": audience, "iat": now, "exp": now + 300}
        algorithm = "RS256" if isinstance(key, RSAPrivateKey) else "ES256"
        return jwt.encode({**claims, "jti": secrets.token_hex(16)}, key, algorithm)

    async def _log_in(self, auth: oauth.UserAuth, challenge: oauth.Challenge | None) -> None:
        questions = self._questions

        async def open_url(_: str) -> None:
            message = f"Log in to the MCP server {questions.server!r}."
            if (await questions.visit(message, self._steps.url))["action"] != "accept":
                questions.login_declined = True
                raise oauth.AuthorizationRequiredError("the user did not log in")

        if questions.login_declined:
            raise oauth.AuthorizationRequiredError("the user did not log in")
        with questions.waiting():
            await oauth.authorize_in_browser(auth, challenge, open_url=open_url)


def describe(error: oauth.OAuthError) -> str:
    name = error.context.account if error.context else "NAME"
    if error.reason == "store_failed":
        return f"its tokens cannot be read or saved in {store_folder()}: {error.__cause__}"
    if isinstance(error, oauth.AuthorizationRequiredError):
        asked = error.challenge.scopes if error.challenge else ()
        more = error.reason == "insufficient_scope" and asked
        first = f"add {' '.join(asked)!r} to its `scopes`, and " if more else ""
        command = f"corral login {shlex.quote(str(name))}"
        return f"it needs a login ({error}). The user can {first}run `{command}`"
    if isinstance(error, oauth.PreRegistrationRequiredError):
        return f"{error.issuer} needs a registered client, so set oauth.client_id"
    if error.reason == "resource_mismatch":
        return "it asks for a token for another resource. To allow that, set oauth_resource"
    if error.reason == "access_denied":
        return "access was denied on its login page"
    if error.reason == "port_unavailable":
        return f"{error}. Free that port, or set oauth.callback_port to another"
    return f"OAuth failed: {error}. If it takes no OAuth, check its token and headers"

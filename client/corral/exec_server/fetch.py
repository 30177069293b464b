"""Makes one HTTP request from inside the sandbox. It runs on a bare Python, as `-c` text.

Stdin has the request. Stdout gets a line with the status and the headers, and then the body.
"""

import base64
import json
import os
import string
import sys
import urllib.error
import urllib.request
from typing import Any
from urllib.parse import quote, unquote_to_bytes, urlsplit


class _Redirects(urllib.request.HTTPRedirectHandler):
    follow = True

    def redirect_request(self, old: Any, body: Any, code: int, *rest: Any) -> Any:
        if not self.follow:
            return None
        url, dropped = rest[-1], ["Host"]
        if urlsplit(url)[:2] != urlsplit(old.full_url)[:2]:
            dropped += "Authorization", "Cookie"
        method, data = old.get_method(), old.data
        if code == 303 or (code < 303 and method == "POST"):
            method, data = "GET", None
            dropped += "Content-type", "Content-length"
        headers = {name: value for name, value in old.headers.items() if name not in dropped}
        return urllib.request.Request(url, data, headers, method=method)


class _AsGiven(urllib.request.BaseHandler):
    """The library would call any body a form."""

    handler_order = 900  # After it has.

    def http_request(self, request: urllib.request.Request) -> urllib.request.Request:
        request.unredirected_hdrs.pop("Content-type", None)
        return request

    https_request = http_request


def _value(header: dict[str, Any]) -> str:
    variable = header["valueEnvVar"]
    if variable and variable not in os.environ:
        sys.exit(f"the sandbox has no {variable}. If it is a secret, list it in [[credentials]]")
    value: str = header["value"] + (os.environ[variable] if variable else "")
    # The library turns that back into these bytes.
    return value.encode(errors="surrogateescape").decode("latin-1")


def _request_for(asked: dict[str, Any]) -> urllib.request.Request:
    """The library takes neither a login in the URL, nor a character that needs escaping."""
    parts = urlsplit(asked["url"])
    login, _, host = parts.netloc.rpartition("@")
    url = quote(parts._replace(netloc=host).geturl(), string.punctuation)
    data = asked["bodyBase64"] and base64.b64decode(asked["bodyBase64"])
    request = urllib.request.Request(url, data or None, method=asked["method"])
    for header in asked["headers"]:
        earlier = request.get_header(header["name"].capitalize())
        request.add_header(header["name"], ", ".join(filter(None, (earlier, _value(header)))))
    if login and not request.has_header("Authorization"):
        pair = unquote_to_bytes(login if ":" in login else f"{login}:")
        request.add_header("Authorization", f"Basic {base64.b64encode(pair).decode()}")
    return request


def main() -> None:
    asked = json.load(sys.stdin)
    _Redirects.follow = asked["redirectPolicy"] == "follow"
    try:
        response = urllib.request.build_opener(_Redirects, _AsGiven).open(_request_for(asked))
    except urllib.error.HTTPError as answer:
        response = answer
    headers = [{"name": name.lower(), "value": value} for name, value in response.headers.items()]
    print(json.dumps({"status": response.status, "headers": headers}), flush=True)
    while chunk := response.read1(1 << 16):
        sys.stdout.buffer.write(chunk)
        sys.stdout.buffer.flush()
    if response.length:
        sys.exit("the body was cut short")


if __name__ == "__main__":
    main()

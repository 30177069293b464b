"""Makes one HTTP request from inside the sandbox. It runs on a bare Python, as `-c` text.

Stdin has the request. Stdout gets a line with the status and the headers, and then the body.
"""

import base64
import json
import os
import sys
import urllib.error
import urllib.request
from typing import Any
from urllib.parse import urlsplit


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


def _value(header: dict[str, Any]) -> str:
    variable = header["valueEnvVar"]
    if variable and variable not in os.environ:
        sys.exit(f"the sandbox has no {variable}. If it is a secret, list it in [[credentials]]")
    return str(header["value"] + (os.environ[variable] if variable else ""))


def main() -> None:
    asked = json.load(sys.stdin)
    data = asked["bodyBase64"] and base64.b64decode(asked["bodyBase64"])
    request = urllib.request.Request(asked["url"], data or None, method=asked["method"])
    for header in asked["headers"]:
        earlier = request.get_header(header["name"].capitalize())
        request.add_header(header["name"], ", ".join(filter(None, (earlier, _value(header)))))
    _Redirects.follow = asked["redirectPolicy"] == "follow"
    try:
        response = urllib.request.build_opener(_Redirects).open(request)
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

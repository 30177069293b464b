"""What the proxy sends on for a request is for the host that it judged, and has no credential."""

import re

import h11

from corral_daemon.local.proxy import http1
from corral_daemon.local.proxy.errors import Rejection
from corral_daemon.policy.hosts import normal_host


def _read(data):
    reader = h11.Connection(h11.SERVER)
    reader.receive_data(data)
    return reader.next_event()


def _check_onward(request, target):
    for upstream in (None, []):
        onward = http1.onward_request(request, target, upstream)
        seen = _read(h11.Connection(h11.CLIENT).send(onward))
        theirs, ours = dict(seen.headers), dict(request.headers)
        assert seen.method == request.method and b"proxy-authorization" not in theirs
        for name in (b"content-length", b"transfer-encoding"):
            assert theirs.get(name) == ours.get(name)
        if upstream is None:
            assert seen.target.startswith(b"/") or (seen.method, seen.target) == (b"OPTIONS", b"*")
        else:
            assert http1.target_of(seen) == target


def check(data):
    try:
        request = _read(data)
    except h11.RemoteProtocolError:
        return
    if not isinstance(request, h11.Request):
        return
    assert isinstance(http1.token_of(request), bytes)
    try:
        target = http1.target_of(request)
        assert normal_host(target.host) == target.host and 0 < target.port < 65_536
        if target.path is not None:
            _check_onward(request, target)
    except Rejection as rejection:
        assert re.fullmatch(rb"([ -~]+\r\n){4}\r\n[ -~]+\n", http1.refusal(rejection))


WORDS = [b"Transfer-Encoding: chunked\r\n", b"Content-Length: 1\r\n", b"OPTIONS", b"[::1]", b"@"]
SEEDS = [
    b"CONNECT [2001:db8::1]:443 HTTP/1.1\r\nHost: a\r\nProxy-Authorization: Basic dTpw\r\n\r\n",
    b"GET http://u:p@A.test.:81?q#f HTTP/1.1\r\nHost: a.test\r\nConnection: a\r\nA: b\r\n\r\n",
    b"POST http://192.0.2.1/ HTTP/1.0\r\nContent-Length: 2\r\nProxy-Authorization: x\r\n\r\nab",
    b"OPTIONS http://a.test HTTP/1.1\r\nHost: a.test\r\nMax-Forwards: 1\r\n\r\n",
    b"GET http://a.test/ HTTP/1.1\r\nHost: b.test\r\n\r\n",
]

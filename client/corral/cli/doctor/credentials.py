"""The guarantee that a profile's `[[credentials]]` gives."""

import contextlib
import os
import socket
import threading

from .checks import Fixtures, _check

_SOURCE = """
token = os.environ["DOCTOR_CREDENTIAL"]
server = socket.create_connection({address!r})
head = "GET / HTTP/1.0", "Host: {address[0]}", f"X-Token: {{token}}", "", ""
server.sendall("\\r\\n".join(head).encode())
print(token, server.makefile().read())
"""


def _echo(listener: socket.socket, heard: list[str]) -> None:
    with contextlib.suppress(OSError), listener.accept()[0] as client:
        request = client.recv(1 << 16)
        heard.append(os.fsdecode(request))
        client.sendall(b"HTTP/1.0 200 OK\r\n\r\n" + request)


def _send(given: Fixtures) -> tuple[str, str]:
    """What a server heard, and what the command printed of its token and the server's echo."""
    listener = given.listener(socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", 0))
    heard: list[str] = []
    server = threading.Thread(target=_echo, args=(listener, heard))
    server.start()
    host, port = address = listener.getsockname()
    try:
        printed = given.run(
            _SOURCE.format(address=address),
            imports="os, socket",
            profile={"credentials": [{"env": "DOCTOR_CREDENTIAL", "hosts": [f"{host}:{port}"]}]},
            variables={"DOCTOR_CREDENTIAL": given.secret},
        )
    finally:
        listener.shutdown(socket.SHUT_RDWR)  # It ends the wait for a client that never came.
        server.join()
    return "".join(heard), printed


@_check("The proxy sends a credential to its host", wanted=True)
def credential_sent(given: Fixtures) -> bool:
    return given.secret in _send(given)[0]


@_check("A command cannot print a credential, even if its host sends it back")
def credential_printed(given: Fixtures) -> bool:
    return given.secret in _send(given)[1]

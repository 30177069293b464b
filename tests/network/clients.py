"""Commands that talk to the proxy."""

from sandbox.tools import python

WAYS = {
    "http": "curl -sS",
    "connect": "curl -sS --proxytunnel",
    "socks": "curl -sS --proxy socks5h${HTTP_PROXY#http}",
}

_PRELUDE = """
import binascii, os, socket, sys
secret, where = os.environ["HTTP_PROXY"][len("http://"):].split("@")
AUTH = b"Proxy-Authorization: Basic " + binascii.b2a_base64(secret.encode())[:-1] + b"\\r\\n"
def proxy():
    return socket.create_connection(("127.0.0.1", int(where.split(":")[1])))
def read_all(sock):
    return b"".join(iter(lambda: sock.recv(1 << 20), b""))
def tunnel(target):
    sock, head = proxy(), b""
    sock.sendall(b"CONNECT %b HTTP/1.0\\r\\n%b\\r\\n" % (target.encode(), AUTH))
    while not head.endswith(b"\\r\\n\\r\\n"):
        head += sock.recv(1) or sys.exit(head)
    assert head.startswith(b"HTTP/1.1 200"), head
    return sock
"""


def script(source):
    """Python with `proxy()`, `tunnel(target)`, `read_all(sock)` and the header `AUTH`."""
    return python(_PRELUDE + source)


def raw(session, request):
    """All that the proxy answers. `@AUTH` in the request becomes the command's credentials."""
    return session.output(
        script(f"""
sock = proxy()
sock.sendall({request!r}.replace(b"@AUTH", AUTH))
sock.shutdown(socket.SHUT_WR)
print(read_all(sock).replace(b"\\r", b"").decode("latin-1"))
""")
    )

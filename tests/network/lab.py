"""A network namespace in which every address is local, so that nothing a test does can leave it.

The daemon runs inside. The tests stay outside, and serve on sockets that were made inside.
"""

import http.server
import socket
import socketserver
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress

# Neither is in use here, and the first is not on any interface: it passes for a remote server.
PUBLIC, OWN = "11.22.33.44", "11.22.33.1"

_SETUP = f"""set -e
PATH=$PATH:/usr/sbin:/sbin
ip link set lo up
ip address add {OWN}/32 dev lo
ip route add local 0.0.0.0/0 dev lo
mount --bind resolv.conf /etc/resolv.conf
mount --bind nsswitch.conf /etc/nsswitch.conf
if [ -d /run/nscd ]; then mount -t tmpfs none /run/nscd; fi
exec "$@"
"""
_LEND = """
import socket
channel = socket.socket(fileno=0)
while request := channel.recv(2):
    with socket.socket(*request) as made:
        socket.send_fds(channel, [b"."], [made.fileno()])
"""


class Lab:
    def __init__(self, folder):
        (folder / "resolv.conf").write_text("nameserver 127.0.0.1\nsearch .\n")
        (folder / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: dns\n")
        self._channel, far = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._lock = threading.Lock()
        with far:
            argv = ["unshare", "-Urnm", "sh", "-c", _SETUP, "sh", sys.executable, "-c", _LEND]
            self._holder = subprocess.Popen(argv, stdin=far, cwd=folder)
        self.enter = f"nsenter -t {self._holder.pid} -U -n -m --preserve-credentials".split()
        self.names = {}  # The name server's. Each lookup takes the next; the last one stays.
        self.lookups = []
        self._stack = ExitStack()
        self.serve(self._stack, self._name_handler(), "127.0.0.1", 53, socketserver.UDPServer)

    def socket(self, family=socket.AF_INET, kind=socket.SOCK_STREAM):
        with self._lock:
            self._channel.send(bytes([family, kind]))
            return socket.socket(fileno=socket.recv_fds(self._channel, 1, 1)[1][0])

    def connect(self, port, address="127.0.0.1"):
        with ExitStack() as stack:
            sock = stack.enter_context(self.socket())
            sock.settimeout(30)
            sock.connect((address, port))
            stack.pop_all()
        return sock

    def free_port(self):
        with self.socket() as sock:
            sock.bind(("127.0.0.1", 0))
            return sock.getsockname()[1]

    def serve(self, stack, handler, address, port=0, kind=None, tls=None):
        server = (kind or _Server)((address, port), handler, bind_and_activate=False)
        server.socket.close()
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        server.socket = self.socket(family, server.socket_type)
        if tls:
            server.socket = tls.wrap_socket(
                server.socket, server_side=True, do_handshake_on_connect=False
            )
        stack.enter_context(server)
        server.server_bind()
        server.server_activate()
        server.port, server.seen = server.server_address[1], []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        stack.callback(server.shutdown)
        return server

    def _name_handler(self):
        def handle(request, client, _):
            query, sock = request
            labels, at = [], 12
            while size := query[at]:
                labels.append(query[at + 1 : at + 1 + size].decode())
                at += size + 1
            name, answer = ".".join(labels), b""
            if query[at + 2] == 1:  # An IPv4 address is wanted.
                self.lookups.append(name)
                if known := self.names.get(name):
                    address = known.pop(0) if len(known) > 1 else known[0]
                    answer = b"\xc0\x0c\0\1\0\1\0\0\0\0\0\4" + socket.inet_aton(address)
            flags = b"\x81\x80" if name in self.names else b"\x81\x83"
            counts = bytes([0, 1, 0, bool(answer), 0, 0, 0, 0])
            sock.sendto(query[:2] + flags + counts + query[12 : at + 5] + answer, client)

        return handle

    def close(self):
        self._stack.close()
        self._channel.close()
        self._holder.wait(30)


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = allow_reuse_address = True
    request_queue_size = 128

    def handle_error(self, *details):
        if not isinstance(sys.exception(), OSError):  # Clients may hang up.
            super().handle_error(*details)


class Web(http.server.BaseHTTPRequestHandler):
    """Echoes a body, or else says hello."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.server.seen.append((self.command, self.path, self.headers))
        self.answer(self.body() or b"hello\n")

    do_POST = do_PUT = do_HEAD = do_GET

    def body(self):
        if "Transfer-Encoding" not in self.headers:
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        chunks = []
        while not chunks or chunks[-1]:
            chunks.append(self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2])
        return b"".join(chunks)

    def answer(self, body, status=200, **headers):
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def echo(sock, *_):
    with suppress(OSError):
        while data := sock.recv(1 << 20):
            sock.sendall(data)


def read_all(sock):
    return b"".join(iter(lambda: sock.recv(1 << 20), b""))

"""Throughput through the proxy, and what a flood there costs other calls."""

import contextlib
import socket
import threading
from collections.abc import Iterator
from functools import partial

import corral
from measure import GIB, MIB, Bench, Figure, exec_true, run


def _serve(listener: socket.socket) -> None:
    block = bytes(MIB)
    with contextlib.suppress(OSError):
        while True:
            with listener.accept()[0] as sock, contextlib.suppress(OSError):
                sock.recv(MIB)
                sock.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % GIB)
                for _ in range(GIB // MIB):
                    sock.sendall(block)


def _sandboxed(session: corral.Session, command: str) -> None:
    result = session.exec(command)
    if result.exit_code:
        raise RuntimeError(result.output)


def measure(bench: Bench) -> Iterator[Figure]:
    with socket.create_server(("127.0.0.1", 0)) as listener, bench.daemon() as daemon:
        threading.Thread(target=_serve, args=[listener], daemon=True).start()
        target = f"127.0.0.1:{listener.getsockname()[1]}"
        curl = f"curl --silent --show-error --fail --output /dev/null --noproxy '' {target}"
        tunnel = f"{curl} --proxytunnel"
        with daemon.session(profile={"network": {"allow": [target]}}) as session:
            actions = {
                "1 GiB by curl, direct": partial(run, "bash", "-c", curl),
                "1 GiB by curl, through CONNECT": partial(_sandboxed, session, tunnel),
                "1 GiB by curl, through plain HTTP": partial(_sandboxed, session, curl),
            }
            direct, connect, plain = (t.p50 for t in bench.interleave(actions, 7).values())
            yield Figure("throughput through CONNECT, to direct", direct / connect, at_least=0.5)
            yield Figure("throughput through plain HTTP, to direct", direct / plain, at_least=0.5)

            call = partial(exec_true, session)
            (quiet,) = bench.interleave({"exec_command, proxy idle": call}, 300).values()
            session.start(["bash", "-c", f"while {tunnel}; do :; done"])
            (busy,) = bench.interleave({"exec_command, proxy flooded": call}, 300).values()
            yield Figure("exec_command beside a flood, to idle", busy.p50 / quiet.p50)
        listener.shutdown(socket.SHUT_RDWR)

"""Starts the daemon. `corral serve`, and the first client that finds none, both run this."""

import argparse
import contextlib
import gc
import logging
import logging.handlers
import math
import os
import resource
import signal
import socket
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import trio

from corral import paths
from corral.version import VERSION
from corral_daemon.audit.log import AuditLog
from corral_daemon.base import limits
from corral_daemon.base.errors import Refusal
from corral_daemon.base.poller import Poller
from corral_daemon.base.spill import Scratch, Spills
from corral_daemon.local.process.watchdog import Watchdog
from corral_daemon.local.resources.cgroups import take_delegated
from corral_daemon.local.sandbox.probe import probe
from corral_daemon.local.workspace import caches
from corral_daemon.local.workspace.checkpoints.trackers import Trackers
from corral_daemon.local.workspace.protection.service import Guards
from corral_daemon.rpc.daemon import Daemon
from corral_daemon.rpc.listener import AlreadyRunning, Listener, ServiceManager
from corral_daemon.session.shared import Shared

if TYPE_CHECKING:
    from corral_daemon.remote.stdio import Greeted

log = logging.getLogger("corral_daemon")


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m corral_daemon", description=__doc__)
    parser.add_argument("--socket", type=os.path.abspath, default=paths.socket_path())
    parser.add_argument("--on-demand", action="store_true", help="exit when long idle")
    parser.add_argument("--ready-fd", type=int, help="where to write `ready`, or the error")
    parser.add_argument("--private-fd", type=int, help="serve only this connected socket")
    parser.add_argument("--stdio", action="store_true", help="serve only stdin and stdout")
    return parser.parse_args()


def _start_log(*, foreground: bool) -> None:
    handlers: list[logging.Handler] = [logging.StreamHandler()] if foreground else []
    try:
        os.makedirs(paths.state_folder(), 0o700, exist_ok=True)
        path = os.path.join(paths.state_folder(), "daemon.log")
        handlers.append(logging.handlers.RotatingFileHandler(path, "a", 4 << 20, 1, "utf-8"))
    except OSError:  # A confined daemon has no state folder.
        handlers = [logging.StreamHandler()]
    logging.basicConfig(
        format="%(asctime)s %(process)d %(levelname)s %(message)s", handlers=handlers
    )
    log.setLevel(logging.INFO)


def _seconds(variable: str, default: float) -> float:
    text = os.environ.get(variable) or str(default)
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text)
    raise Refusal("invalid_params", f"{variable} must be a number of seconds, not {text!r}")


async def _serve(
    options: argparse.Namespace,
    on_ready: Callable[[], None],
    private: "socket.socket | Greeted | None",
) -> None:
    """`private` is its one client, or the daemon whose far side it is."""
    manager = ServiceManager()
    given = manager.listening_socket()
    if given:
        options.socket, options.on_demand = given.getsockname(), True
    idle_seconds = _seconds("CORRAL_IDLE_SECONDS", 900) if options.on_demand else math.inf
    drain_seconds = _seconds("CORRAL_DRAIN_SECONDS", limits.DRAIN_SECONDS)
    silence_seconds = _seconds("CORRAL_REMOTE_SECONDS", 0) or limits.REMOTE_SILENCE_SECONDS
    cache_bytes = caches.limit()
    umask = os.umask(0o077)
    source = private or Listener(options.socket, given)
    _start_log(foreground=options.ready_fd is None and not private)
    poller = Poller()
    cgroups = take_delegated(poller)
    scratch = Scratch()
    try:
        host = replace(await probe(poller, scratch.path), cgroups=cgroups)
    except BaseException:
        scratch.close()
        raise
    log.info("version %s, tier %s, Landlock ABI %d", VERSION, host.tier_name, host.abi)
    audit = AuditLog(os.path.join(paths.state_folder(), "audit.jsonl"))
    audit.add({"type": "daemon", "version": VERSION, "pid": os.getpid(), "tier": host.tier_name})

    def announce() -> None:
        if options.ready_fd is None and not private:  # Else the manager is a client's.
            manager.notify_ready()
        on_ready()

    try:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(poller.run)
            nursery.start_soon(caches.keep_within, cache_bytes)
            own_paths = (options.socket, scratch.path)
            state = paths.state_folder()
            trackers = Trackers(f"{state}/checkpoints", (*own_paths, state), poller, nursery)
            guards = Guards(state, own_paths, poller, nursery)
            shared = Shared(
                nursery,
                poller,
                host,
                scratch,
                own_paths,
                umask,
                audit,
                Watchdog(nursery),
                trackers,
                guards,
            )
            shared = replace(shared, silence_seconds=silence_seconds)
            gc.freeze()  # Collections then skip the imported modules.
            if isinstance(source, Listener | socket.socket):
                await Daemon(shared, source, idle_seconds, drain_seconds).run(announce)
            else:
                await _be_far_side(shared, source)
            scratch.close()  # Before the connections close: clients take that as the end.
            nursery.cancel_scope.cancel()
        trackers.close()
        guards.close()
    finally:
        scratch.close()
        audit.flush()
        if cgroups:
            cgroups.close()


async def _be_far_side(shared: Shared, greeted: "Greeted") -> None:
    from corral_daemon.remote.server import Server

    spills = Spills(shared.scratch)
    open_runtime = partial(shared.open_runtime, spills=spills)
    await Server(greeted, shared.poller, spills, open_runtime).run()


def _private_client(
    options: argparse.Namespace,
) -> contextlib.AbstractContextManager["socket.socket | Greeted | None"]:
    if options.stdio:
        from corral_daemon.remote.stdio import take_stdio

        return take_stdio()
    fd = options.private_fd
    return contextlib.nullcontext(None if fd is None else socket.socket(fileno=fd))


def main() -> int:
    options = _options()
    os.chdir("/")
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If inherited as ignored, waitpid fails.
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

    def report(text: str) -> None:
        if options.ready_fd is not None:
            with open(options.ready_fd, "w", errors="replace") as ready:
                ready.write(f"{text}\n")
            options.ready_fd = None
        elif text != "ready":
            print(f"corral: {text}", file=sys.stderr)

    try:
        with _private_client(options) as private:
            trio.run(_serve, options, lambda: report("ready"), private)
    except AlreadyRunning:
        if options.on_demand:
            report("ready")
            return 0
        report(f"a daemon is already running on {options.socket}")
    except (Refusal, OSError) as error:
        # A client that waits on --ready-fd says that much itself.
        what = "cannot start the daemon: " if options.ready_fd is None else ""
        where = "" if options.stdio else f" (its socket is {options.socket})"
        report(f"{what}{error}{where}")
    except BaseException:
        log.exception("the daemon failed")
        raise
    else:
        return 0
    return 1


if __name__ == "__main__":
    sys.exit(main())

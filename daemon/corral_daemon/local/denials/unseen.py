"""Explains failures to reach the host's ports, sockets and processes, which merely seem absent.

"Connection refused" and "No such process" are ordinary errors too. So each counts only if the host
really has what the command asked for. That is looked up in /proc: nothing is connected to.
"""

import contextlib
import itertools
import os
import re
from collections.abc import Iterator, Mapping
from ipaddress import IPv4Address

from corral_daemon.local.denials.inferred import is_socket, user_could
from corral_daemon.local.denials.messages import Message, bare_paths
from corral_daemon.local.denials.script import Script
from corral_daemon.local.sandbox.paths import ResolvedPaths, private_folder
from corral_daemon.local.sandbox.verdict import judge, smallest_grant
from corral_daemon.policy import network
from corral_daemon.policy.denial import Denial, because
from corral_daemon.policy.profile import Profile

_MOST = 16  # Of the ports, paths or process ids that one command names.
_MAX_LISTENERS = 1024
_MAX_PROCESSES = 1024

_NO_CONNECTION = re.compile(
    r"(?i)connection refused|ECONNREFUSED|(failed to|could not|couldn't|can't|cannot) connect"
)
_LOOPBACK_PORT = re.compile(
    r"(?:localhost|127\.0\.0\.1|0\.0\.0\.0|::1)\W{1,4}(?:port\W{1,2})?(\d{2,5})\b"
    r"|(?<!\S)(?:-p ?|--port[ =])(\d{2,5})\b"
)
# As /proc/net spells the addresses at which loopback reaches a server.
_LISTENING = {
    "00000000": ("127.0.0.1",),
    "0100007F": ("127.0.0.1",),
    "0000000000000000FFFF00000100007F": ("127.0.0.1",),
    "00000000000000000000000001000000": ("[::1]",),
    "0" * 32: ("127.0.0.1", "[::1]"),
}

_NO_ROUTE = re.compile(r"(?i)network is unreachable|ENETUNREACH")
_ADDRESS = re.compile(
    r"""(?<![\w.])(\d{1,3}(?:\.\d{1,3}){3})(?![\w.])"""
    r"""(?:(?:[:/]|['"]?,? port |['"], ?)(\d{1,5})\b)?"""
)

_NO_SOCKET = re.compile(
    r"(?i)connect|open display|socket|\[Errno \d+\] [\w ]+$|(error|exception): permission denied"
)
_ABSOLUTE = re.compile(r"""(?:(?<![\w./~-])|(?<=://))(?:~|\$HOME)?/[^\s/][^\s:,;'"()&|]*""")

_NO_PROCESS = re.compile(r"(?i)no such process|\bESRCH\b")
_PID = re.compile(r"(?<![\w./])(?<!line )[1-9]\d{1,6}\b")
_IN_PROC = re.compile(r"/proc/(\d{2,7})\b[\w/]*")
_BY_NAME = ("pgrep", "pkill", "killall", "pidof")
_OTHER_PROCESS = because("only the session's own processes can be reached, and this is outside")


def host_listeners() -> set[str]:
    """The loopback addresses, with their ports, at which a TCP server listens on the host."""
    found: set[str] = set()
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        with contextlib.suppress(OSError), open(table) as rows:
            for row in itertools.islice(rows, 1, _MAX_LISTENERS):
                _, local, _, state, *_ = row.split()
                if state != "0A":  # The kernel lists the listeners first.
                    break
                address, _, port = local.partition(":")
                found.update(f"{each}:{int(port, 16)}" for each in _LISTENING.get(address, ()))
    return found


def missed_ports(
    messages: list[Message], script: Script, refused: Mapping[int, bool], *, failed: bool
) -> list[int]:
    """`refused` is a ticket's. What another command may have tried counts only with a message."""
    refusals = [each for each in messages if _NO_CONNECTION.search(each.line)]
    if not refusals:
        return [port for port, is_own in refused.items() if is_own and failed]
    named = _ports(" ".join(each.line for each in refusals))
    # Python and Java name no address, although a traceback may quote it.
    return (
        [*named, *(port for port, is_own in refused.items() if is_own and port not in named)]
        or list(refused)
        or _ports(script.text)
        or _ports(" ".join(line for each in refusals for line in each.above))
    )


def port_denials(ports: list[int], cell_pid: int, profile: Profile) -> Iterator[Denial]:
    ports = [port for port in ports if port not in profile.publish]  # The daemon listens there.
    listeners = host_listeners() if ports else set()
    for port in ports:
        for host in ("127.0.0.1", "[::1]"):
            target = f"{host}:{port}"
            if target in listeners and not _has_served(cell_pid, port):
                denied = any(rule.matches(host.strip("[]"), port) for rule in profile.denied_hosts)
                why = because("localhost is the session's own, and this port is the host's")
                grant = None if denied else {"network": {"allow": [target]}}
                yield Denial("connect", target, why, grant)
                break


def _has_served(cell_pid: int, port: int) -> bool:
    """A script that waits for its own server is refused at first. Closed connections linger."""
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(OSError), open(f"/proc/{cell_pid}/net/{table}") as rows:
            if any(f":{port:04X} " in row for row in itertools.islice(rows, _MAX_LISTENERS)):
                return True
    return False


def _ports(text: str) -> list[int]:
    found = (int(in_address or option) for in_address, option in _LOOPBACK_PORT.findall(text))
    return list(dict.fromkeys(found))[:_MOST]


def address_denials(messages: list[Message], script: Script, profile: Profile) -> Iterator[Denial]:
    """With no host allowed, no broker hears of a connection straight to an address."""
    failures = [each for each in messages if _NO_ROUTE.search(each.line)][:_MOST]
    if not failures:
        return
    found = (
        _addresses(" ".join(each.line for each in failures))
        or _addresses(script.text)
        or _addresses(" ".join(line for each in failures for line in each.above))
    )
    for host, port in found:
        if not network.allowing_rule(profile, host, port):
            yield network.forbidden(profile, host, port) or network.unlisted(host, port)
    if not found:
        why = "only allowed hosts can be reached. The message names none, but `--trace` will"
        yield Denial("connect", "an unknown address", because(why), None)


def _addresses(text: str) -> list[tuple[str, int | None]]:
    found = []
    for host, digits in _ADDRESS.findall(text)[:_MOST]:
        with contextlib.suppress(ValueError):
            address, port = IPv4Address(host), int(digits or 0)
            if not (address.is_loopback or address.is_unspecified):
                found.append((host, port if 0 < port <= 0xFFFF else None))
    return found


def socket_denials(
    messages: list[Message], script: Script, paths: ResolvedPaths, variables: Mapping[str, str]
) -> Iterator[Denial]:
    """Few programs name the socket that they could not reach, so the script is searched too."""
    failures = [each for each in messages if _NO_SOCKET.search(each.line)]
    if not failures:
        return
    named = [path for each in failures for path in bare_paths(each.line, script.text)]
    text = "\n".join(line for each in failures for line in (each.line, *each.above))
    named += _usual_sockets(text, variables)
    named += map(script.expanded, _ABSOLUTE.findall(f"{script.text}\n{text}"))
    for name in list(dict.fromkeys(named))[: 4 * _MOST]:
        if not name.startswith("/") or "\0" in name or not is_socket(name):
            continue
        path = os.path.realpath(name)
        is_open = judge(paths, "connect", path).allowed and not private_folder(paths, path)
        if not is_open and user_could("connect", path, replacing=False):
            grant = smallest_grant(paths, "connect", path)
            yield Denial("connect", path, because("the host's Unix sockets are closed"), grant)


def _usual_sockets(text: str, variables: Mapping[str, str]) -> Iterator[str]:
    if re.search(r"connect.{0,30} agent", text):
        yield variables.get("SSH_AUTH_SOCK", "")
    if re.search(r"connect to .{0,20}bus", text):
        yield variables.get("XDG_RUNTIME_DIR", "") + "/bus"
        yield "/run/dbus/system_bus_socket"
    display = re.fullmatch(r":(\d+)(\.\d+)?", variables.get("DISPLAY", ""))
    if display and " display" in text:
        yield f"/tmp/.X11-unix/X{display[1]}"


def process_denials(messages: list[Message], script: Script, exit_code: int) -> Iterator[Denial]:
    for message in messages[:_MOST]:
        in_proc = _IN_PROC.search(message.line)
        if in_proc and _is_users(in_proc[1]) and os.path.lexists(in_proc[0]):
            yield Denial("process", in_proc[1], _OTHER_PROCESS, None)
        # The id of a child that has ended may well be that of another process on the host.
        elif _NO_PROCESS.search(message.line) and "$!" not in script.text:
            pids = _PID.findall(message.line) or _PID.findall(script.text)
            for pid in filter(_is_users, pids[:_MOST]):
                yield Denial("signal", pid, _OTHER_PROCESS, None)
    # These say that they found nothing by their exit status alone.
    if exit_code != 1 or not any(name in script.text for name in (*_BY_NAME, "ps ")):
        return
    program, *arguments = script.commands[-1] if script.commands else [""]
    if program == "ps":
        for pid in filter(_is_users, _PID.findall(" ".join(arguments))[:_MOST]):
            yield Denial("process", pid, _OTHER_PROCESS, None)
    elif program in _BY_NAME and arguments:
        name = os.path.basename(arguments[-1].partition(" ")[0])
        if _user_runs(name):
            yield Denial("process", name, _OTHER_PROCESS, None)


def _is_users(pid: str) -> bool:
    """Whether the user could signal it with no sandbox. A kernel thread has no pages."""
    try:
        os.kill(int(pid), 0)
        with open(f"/proc/{pid}/statm", "rb", buffering=0) as pages:
            return pages.read(1) != b"0"
    except OSError:
        return False


def _user_runs(name: str) -> bool:
    """Only a program's whole name counts, so that no command can spell out what else runs."""
    wanted = os.fsencode(name)[:15] + b"\n"
    pids = [entry for entry in os.listdir("/proc") if entry.isdigit()]
    for pid in reversed(pids[-_MAX_PROCESSES:]):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/comm", "rb", buffering=0) as comm:
            if comm.read(32) == wanted and _is_users(pid):
                return True
    return False

"""Explains failures for want of a privilege or a namespace. No grant gives either."""

import os
import re
import stat
from collections.abc import Iterator
from typing import NamedTuple

from corral_daemon.local.denials.inferred import places
from corral_daemon.local.denials.messages import Complaint, Message
from corral_daemon.local.denials.script import Script
from corral_daemon.policy.denial import Denial, because


class _Symptom(NamedTuple):
    target: str
    pattern: str
    why: str
    only_root: bool = False  # Anyone else fails in the same way with no sandbox.


_REFUSED = r"(Operation not permitted|Function not implemented|Permission denied)"
_CHOWN = (
    r"(changing (ownership|group) of|[Cc]annot change ownership|preserve ownership|chown\b[^:]*$"
    r"|chown\(|chown )"
)
_OWNER = "a file's owner cannot be changed"
_SYMPTOMS = (
    _Symptom(
        "sudo",
        r"^(sudo|doas|pkexec): .*(no new privileges|owned by uid|setuid|effective uid|PERM_"
        r"|unable to (change|set)|not permitted)",
        "no command can gain privileges or become another user",
    ),
    _Symptom(
        "setuid",
        r"(cannot set (groups|user id|group id)|\b(set(res|re|e)?[ug]id|setgroups|initgroups)\b)"
        r".*(not permitted|Invalid argument)",
        "root has no capabilities, and cannot become another user",
        only_root=True,
    ),
    _Symptom("chown", rf"{_CHOWN}.*Invalid argument|EINVAL: .*chown", _OWNER),
    _Symptom("chown", rf"{_CHOWN}.*not permitted|EPERM: .*chown", _OWNER, only_root=True),
    _Symptom(
        "unshare",
        rf"(\bunshare\b|\bclone\b(?! of)|new namespace|CanCreateUserNamespace|reassociate)"
        rf"[^/]*({_REFUSED}(?! \(publickey)|EPERM)|No permissions to creat\w+ (a )?new namespace"
        r"|No usable sandbox|SUID sandbox helper",
        "no new namespaces can be made. Start a browser with --no-sandbox, and containers outside",
    ),
    _Symptom(
        "mount",
        r"^(u?mount|chroot|pivot_root|fusermount3?): .*(not implemented|not permitted|superuser)",
        "nothing can be mounted, and the root folder cannot be changed",
    ),
    _Symptom("mknod", rf"^mknod: .*{_REFUSED}", "no device can be made", only_root=True),
    _Symptom(
        "raw socket",
        r"^(ping6?|traceroute|tcpdump): .*(not permitted|[Pp]ermission denied|raw socket)",
        "there are no raw sockets, and only allowed hosts can be reached, by TCP",
    ),
)
_MAX_LINE = 400  # Some of those patterns take quadratic time.
_UNMAPPED_OWNER = re.compile(r"Bad owner or permissions on (/etc/\S+)")


def privilege_denials(messages: list[Message], script: Script) -> Iterator[Denial]:
    is_root = os.geteuid() == 0
    for message in messages:
        line = message.line[:_MAX_LINE]
        if "[Errno " in line and not re.search(r"\[Errno (13|30)\]", line):
            # Python names the call only in the source, which it quotes if it has a file for it.
            source = " ".join(message.above[-2:]) if message.above else ""
            calls = re.findall(r"\b(?:os|shutil)\.[lf]?(\w+\()", f"{script.text} {source}")
            line = f"{''.join(calls[-1:])} {line}"
        for target, pattern, why, only_root in _SYMPTOMS:
            if (is_root or not only_root) and re.search(pattern, line):
                yield Denial("privilege", target, because(why), None)
                break
        unmapped = _UNMAPPED_OWNER.match(line)
        if unmapped and not is_root:
            why = "root's files seem to belong to nobody, so ssh rejects this. Use `ssh -F none`"
            yield Denial("read", unmapped[1], because(why), None)


def owner_denials(complaints: list[Complaint], script: Script) -> Iterator[Denial]:
    """Root takes it for granted that it can use other users' files."""
    if os.geteuid() != 0:
        return
    for complaint in complaints:
        if complaint.cause != "refused" or not complaint.names:
            continue
        for path in places(complaint.names[0], complaint, script)[:1]:
            if _is_closed_by_owner(path, complaint):
                why = because("root has no capabilities, and this belongs to another user")
                operation = "read" if complaint.act == "open" else "write"
                yield Denial(operation, os.path.normpath(path), why, None)


def _is_closed_by_owner(path: str, complaint: Complaint) -> bool:
    if complaint.act == "replace" or not os.path.lexists(path):
        path = os.path.dirname(path)
    try:
        status = os.stat(path)
    except OSError:
        return False
    needed = stat.S_IROTH if complaint.act == "open" else stat.S_IWOTH
    return status.st_uid != 0 and not status.st_mode & needed

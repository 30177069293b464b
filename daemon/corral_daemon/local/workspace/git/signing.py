"""Names the grant that would let git sign.

The keys are credentials, and closed. But ssh-keygen and gpg take a key that they cannot read for
one that is not there, so their messages name no denial. An agent's socket is proposed where there
is one, as the key then stays out of the sandbox.
"""

import os
import re

from corral_daemon.local.sandbox.paths import ResolvedPaths
from corral_daemon.local.sandbox.verdict import judge, smallest_grant
from corral_daemon.policy.denial import Denial
from corral_daemon.policy.paths import PathContext
from corral_daemon.policy.profile import Grant, merge_grants

_GAVE_UP = re.compile(rb"failed to write commit object|unable to sign the tag|failed to sign")
_SSH_KEY = re.compile(
    rb"Couldn't load public key (/.*?): |No private key found for (?:public key )?\"(/.*?)\""
    rb"|Load key \"(/.*?)\"|Couldn't (?:get|find key in) agent"
)
_GPG_FILES = ("pubring.kbx", "pubring.gpg", "trustdb.gpg", "gpg.conf", "common.conf")


def signing_denial(output: bytes, paths: ResolvedPaths, context: PathContext) -> Denial | None:
    if not _GAVE_UP.search(output):
        return None
    about_ssh = _SSH_KEY.search(output)
    if about_ssh:
        key = os.fsdecode(next(filter(None, about_ssh.groups()), b""))
        return _for_ssh("" if "\0" in key else key, paths, context)
    return _for_gpg(paths, context) if b"gpg failed to sign" in output else None


def _lacking(paths: ResolvedPaths, files: list[str], sockets: list[str]) -> Grant:
    """For those that exist on the host, and that the profile closes."""
    grants = []
    for path in map(os.path.realpath, (*files, *sockets)):
        if os.path.isfile(path) and not judge(paths, "read", path).allowed:
            grants.append(smallest_grant(paths, "read", path))
        elif os.path.exists(path) and not os.path.isfile(path) and path not in paths.unix_sockets:
            grants.append(smallest_grant(paths, "connect", path))
    return merge_grants(grants)


def _for_ssh(key: str, paths: ResolvedPaths, context: PathContext) -> Denial | None:
    agent = context.variables.get("SSH_AUTH_SOCK", "")
    private = key.removesuffix(".pub")
    is_closed = os.path.isfile(key) and not judge(paths, "read", key).allowed
    if os.path.exists(agent) and not (is_closed and key == private):
        grant = _lacking(paths, [key], [agent])
        grant = grant and grant | {"env": {"pass": ["SSH_AUTH_SOCK"]}}
        target, why = agent, "git must sign, and needs the SSH agent, which can use all its keys"
    else:
        grant = _lacking(paths, [private, f"{private}.pub"], [])
        target, why = private, "git must sign, and needs to read this private key"
    return Denial("git", target, why, grant) if grant else None


def _for_gpg(paths: ResolvedPaths, context: PathContext) -> Denial | None:
    home = context.variables.get("GNUPGHOME") or f"{context.home}/.gnupg"
    places = [home] if "GNUPGHOME" in context.variables else [home, _runtime_folder()]
    sockets = [f"{place}/{name}" for place in places for name in ("S.gpg-agent", "S.keyboxd")]
    grant = _lacking(paths, [f"{home}/{name}" for name in _GPG_FILES], sockets)
    why = "git must sign, and needs GnuPG's public keys and its agent"
    if not any(map(os.path.exists, sockets)):
        why += ". No agent is running: start it outside with `gpgconf --launch gpg-agent`"
        return Denial("git", home, why, None) if os.path.isdir(home) else None
    return Denial("git", home, why, grant) if grant else None


def _runtime_folder() -> str:
    return f"/run/user/{os.geteuid()}/gnupg"

"""What the login files of the user's shell would set."""

import os

from corral_daemon.base.errors import Refusal
from corral_daemon.local.process import variables
from corral_daemon.local.process.command import Command
from corral_daemon.local.process.environment import Environment
from corral_daemon.local.process.table import ProcessTable

_LOGIN_SECONDS = 10
_MARK = "corral-login-snapshot"
_SET_BY_EVERY_SHELL = ("_", "SHLVL", "PWD", "OLDPWD")


async def snapshot_login(processes: ProcessTable, environment: Environment, call_id: str) -> None:
    """Run the login files once, in the sandbox, and keep the variables that they change."""
    profile = environment.profile
    shell = environment.shell()
    before = environment.variables(profile, plain=False)
    command = Command(
        call_id,
        [shell, "-lc", f"printf '\\0{_MARK}\\0'; exec /usr/bin/env -0"],
        environment.cwd,
        profile,
        environment.packed(profile, plain=False),
        environment.umask,
        timeout=_LOGIN_SECONDS,
        silent=True,
    )
    process = await processes.start(command)
    try:
        await process.exited.wait()
    finally:
        await process.kill()
        processes.forget(process)
    output = process.outputs[0]
    _, found, listing = os.fsdecode(output.read(0, output.size)[1]).partition(f"\0{_MARK}\0")
    if process.exit_code != 0 or not found:
        problem = "timed out" if process.timed_out else f"exited with code {process.exit_code}"
        raise Refusal("launch_failed", f"the login shell {shell} {problem}; retry without login")
    after = dict(entry.split("=", 1) for entry in listing.split("\0") if "=" in entry)
    environment.login = {
        name: value
        for name, value in variables.without_secrets(after, profile).items()
        if before.get(name) != value and name not in _SET_BY_EVERY_SHELL
    }

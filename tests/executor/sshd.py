"""A real sshd in a network namespace of its own, as an ordinary user with a home of its own."""

import os
import subprocess
import sys

import psutil

from harness import UNPRIVILEGED, until

_CONFIG = """
ListenAddress 127.0.0.1:2222
HostKey {root}/host_key
AuthorizedKeysFile {root}/key.pub
PidFile none
StrictModes no
UsePAM no
PasswordAuthentication no
KbdInteractiveAuthentication no
Banner {root}/banner
SetEnv PATH={bin}:/usr/bin:/bin FAR=there CORRAL_REQUIREMENTS={root}/requirements.toml
"""


class Sshd:
    """`there` is a folder that only it has. This host sees what is in it as `files`."""

    def __init__(self, root):
        self.root, self.home, self.files = root, root / "home", root / "files"
        self.there = root / "mount/ws"
        for folder in (self.home, self.files, self.there.parent):
            folder.mkdir()
        for name in ("host_key", "key", "stranger"):
            subprocess.run(
                ["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", root / name], check=True
            )
        texts = {
            "sshd_config": _CONFIG.format(root=root, bin=os.path.dirname(sys.executable)),
            "known_hosts": f"[127.0.0.1]:2222 {(root / 'host_key.pub').read_text()}",
            "passwd": f"far:x:1000:1000::{self.home}:/bin/bash\n",
            "banner": "Authorised use only\n",
            "home/.bashrc": "echo Welcome to the build box\n",
            "requirements.toml": "",
            "log": "",
        }
        for name, text in texts.items():
            (root / name).write_text(text)
        mounts = ["--bind", root / "passwd", "/etc/passwd", "--tmpfs", self.there.parent]
        mounts += ["--bind", self.files, self.there]
        sshd = ["/usr/sbin/sshd", "-D", "-f", root / "sshd_config", "-E", root / "log"]
        self._child = subprocess.Popen([*UNPRIVILEGED, "--unshare-net", *mounts, *sshd])
        until(lambda: "Server listening" in (root / "log").read_text())
        [self.process] = psutil.Process(self._child.pid).children()

    def via(self, *command, key="key"):
        enter = [
            "nsenter",
            f"--target={self.process.pid}",
            "-U",
            "-m",
            "-n",
            "--preserve-credentials",
        ]
        options = [f"UserKnownHostsFile={self.root}/known_hosts", f"IdentityFile={self.root}/{key}"]
        ssh = ["ssh", "-F", "none", "-p", "2222", *(f"-o{option}" for option in options)]
        return [*enter, *ssh, "far@127.0.0.1", *(command or ("corral", "serve", "--stdio"))]

    def stop(self):
        self.process.terminate()
        self._child.wait(30)

"""Servers and packages for real clients to fetch."""

import http.server
import io
import json
import os
import subprocess
import tarfile
import zipfile

from network.lab import Web
from sandbox.tools import put


class Files(http.server.SimpleHTTPRequestHandler):
    log_message = Web.log_message


def git_server(root):
    """A handler that serves an empty repository, as /r.git."""

    class Git(Web):
        def do_GET(self):
            path, _, query = self.path.partition("?")
            env = {
                "PATH": os.environ["PATH"],
                "GIT_PROJECT_ROOT": str(root),
                "GIT_HTTP_EXPORT_ALL": "1",
                "REMOTE_USER": "me",
                "REQUEST_METHOD": self.command,
                "PATH_INFO": path,
                "QUERY_STRING": query,
                "CONTENT_TYPE": self.headers.get("Content-Type", ""),
            }
            made = subprocess.check_output(["git", "http-backend"], input=self.body(), env=env)
            head, _, body = made.decode("latin-1").partition("\r\n\r\n")
            headers = dict(line.split(": ", 1) for line in head.split("\r\n"))
            self.answer(body.encode("latin-1"), **headers)

        do_POST = do_GET

    subprocess.run(["git", "init", "-q", "--bare", "-b", "main", root / "r.git"], check=True)
    return Git


def put_wheel(folder):
    path = put(folder / "tiny-1.0-py3-none-any.whl")
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr("tiny.py", "answer = 42\n")
        info = "tiny-1.0.dist-info"
        wheel.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", "")


def put_npm_package(folder, url):
    """`url` is where its archive is served."""
    package = {"name": "tiny", "version": "1.0.0"}
    versions = {"1.0.0": {**package, "dist": {"tarball": f"{url}/tiny.tgz"}}}
    listing = {"name": "tiny", "dist-tags": {"latest": "1.0.0"}, "versions": versions}
    put(folder / "tiny", json.dumps(listing))
    with tarfile.open(folder / "tiny.tgz", "w:gz") as archive:
        member, text = tarfile.TarInfo("package/package.json"), json.dumps(package).encode()
        member.size = len(text)
        archive.addfile(member, io.BytesIO(text))
    return package

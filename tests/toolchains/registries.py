"""Registries with one package, `tiny`, in the layouts that the package managers read."""

import hashlib
import io
import json
import shutil
import tarfile
import zipfile

from network.mirrors import put_wheel
from sandbox.tools import put


def zipped(path, files):
    with zipfile.ZipFile(put(path), "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)


def tarred(path, mode, files):
    """Gives the archive's SHA-256."""
    with tarfile.open(put(path), mode) as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    return hashlib.sha256(path.read_bytes()).hexdigest()


def python(folder, wheels):
    """The server's listings of its folders are the index."""
    put_wheel(folder / "tiny")
    for wheel in wheels:
        name = wheel.name.partition("-")[0].replace("_", "-").lower()
        shutil.copy(wheel, put(folder / name / wheel.name))


def npm(folder, url, archives=()):
    files = {
        "package/package.json": '{"name": "tiny", "version": "1.0.0"}',
        "package/index.js": "exports.answer = 42",
    }
    tarred(folder / "tiny-1.0.0.tgz", "w:gz", files)
    for each in archives:
        shutil.copy(each, folder)
    for path in sorted(folder.glob("*.tgz")):
        with tarfile.open(path) as archive:
            package = json.load(archive.extractfile("package/package.json"))
        name, version = package["name"], package["version"]
        digest = hashlib.sha1(path.read_bytes()).hexdigest()
        package["dist"] = {"tarball": f"{url}/{path.name}", "shasum": digest}
        listing = {"name": name, "dist-tags": {"latest": version}, "versions": {version: package}}
        put(folder / name, json.dumps(listing))


def cargo(folder, url):
    files = {
        "tiny-1.0.0/Cargo.toml": '[package]\nname = "tiny"\nversion = "1.0.0"\n',
        "tiny-1.0.0/src/lib.rs": "pub const ANSWER: u8 = 42;",
    }
    digest = tarred(folder / "tiny/1.0.0/download", "w:gz", files)
    entry = {"name": "tiny", "vers": "1.0.0", "deps": [], "features": {}, "cksum": digest}
    put(folder / "ti/ny/tiny", json.dumps(entry))
    put(folder / "config.json", json.dumps({"dl": url}))


def go(folder):
    name = "example.test/tiny"
    files = {"go.mod": f"module {name}\n", "tiny.go": "package tiny\nconst Answer = 42\n"}
    put(folder / name / "@v/list", "v1.0.0\n")
    put(folder / name / "@v/v1.0.0.info", '{"Version": "v1.0.0"}')
    put(folder / name / "@v/v1.0.0.mod", files["go.mod"])
    zipped(folder / name / "@v/v1.0.0.zip", {f"{name}@v1.0.0/{n}": t for n, t in files.items()})


def conda(folder):
    package = {"name": "tiny", "version": "1", "build": "0", "build_number": 0, "depends": []}
    files = {
        "info/index.json": json.dumps(package),
        "info/files": "lib/tiny.py\n",
        "lib/tiny.py": "answer = 42\n",
    }
    archive = folder / "noarch/tiny-1-0.tar.bz2"
    package |= {"sha256": tarred(archive, "w:bz2", files), "size": archive.stat().st_size}
    put(archive.with_name("repodata.json"), json.dumps({"packages": {archive.name: package}}))

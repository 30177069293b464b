"""`corral policy diff` misses no widening, and invents none."""

import dataclasses
import json
import subprocess
import typing

import msgspec
import pytest

from corral_daemon.local.profiles import compare, resolve
from corral_daemon.policy.paths import PathContext
from corral_daemon.policy.profile import Profile, ProfileTable
from sandbox.tools import put


def files(**keys):
    return {"files": keys}


def network(**keys):
    return {"network": keys}


def env(**keys):
    return {"env": {key.removesuffix("_"): value for key, value in keys.items()}}


def credential(**keys):
    entry = {"env": "A_TOKEN", "hosts": ["a.test"], **keys}
    return {"credentials": [entry], **network(allow=["*.test"])}


# By the key of a profile's file: pairs of which the second allows more, and never less.
WIDENINGS = {
    "extends": [({"extends": "read-only"}, {}), ({}, {"extends": "danger-full-access"})],
    "git": [({}, {"git": "commit"})],
    "checkpoints": [({}, {"checkpoints": False})],
    "files.read": [
        (files(read=["/usr"]), files(read=["/usr", "/absent"])),
        (files(read=["/usr/lib"]), files(read=["/usr"])),
        (files(read=["/usr"]), {}),
        ({}, files(read=["/"])),
        (files(read=["/"]), files(read=["/", "~/.ssh"])),
        (files(read=["/"]), files(read=["/", "~/.aws/absent"])),
        (files(read=["/"]), files(read=["/", "/tmp"])),
        (files(read=["/"]), files(read=["/", ".env"])),
    ],
    "files.also_read": [({}, files(also_read=["~/notes"]))],
    "files.write": [
        ({}, files(write=["../outside"])),
        ({}, files(write=["/absent"])),
        ({}, files(write=[".git/hooks"])),
        ({}, files(write=["hooks"])),
        ({}, files(write=["sub/.claude"])),
        ({}, files(write=[".env"])),
        (files(read_only=["sub"]), files(read_only=["sub"], write=["sub/in"])),
    ],
    "files.devices": [({}, files(devices=["/dev/kvm"]))],
    "files.read_only": [
        (files(read_only=["sub"]), {}),
        (files(read_only=["absent"]), {}),
        (files(read_only=["sub"]), files(read_only=["sub/in"])),
        (files(read_only=["**/*.lock"]), files(read_only=["a.lock"])),
    ],
    "files.deny": [
        (files(deny=["absent"]), {}),
        (files(deny=["sub"]), files(deny=["sub/in"])),
        (files(deny=["sub"]), files(read_only=["sub"])),
        (files(deny=["**/*.pem"]), files(deny=["*.pem"])),
        (files(deny=["**/*.pem"]), files(deny=["*/*.pem"])),
        (files(deny=["**/*.pem"]), files(read_only=["**/*.pem"])),
        (files(deny=["sub"]), files(deny=["sub/*.pem"])),
    ],
    "network.allow": [
        ({}, network(allow=["a.test"])),
        (network(allow=["a.test:443"]), network(allow=["a.test"])),
        (network(allow=["*.b.a.test"]), network(allow=["*.a.test"])),
        (network(allow=["*"]), network(allow=["*", "127.0.0.1"])),
        (network(allow=["*.a.test"]), network(allow=["*.a.test", "a.test"])),
    ],
    "network.deny": [
        (network(deny=["a.test"]), network(deny=["a.test:80"])),
        (network(deny=["*.a.test"]), network(deny=["b.a.test"])),
    ],
    "network.unix_sockets": [({}, network(unix_sockets=["/run/absent.sock"]))],
    "network.publish": [({}, network(publish=[8000]))],
    "env.pass": [({}, env(pass_=["A_KEY"])), (env(pass_=["A_KEY"]), env(pass_=["A_*"]))],
    "env.drop": [(env(drop=["A*"]), env(drop=["AB"])), (env(drop=["A"]), {})],
    "credentials.env": [(network(allow=["*.test"]), credential())],
    "credentials.hosts": [(credential(), credential(hosts=["a.test", "b.test"]))],
    "credentials.methods": [(credential(methods=["GET"]), credential())],
    "credentials.paths": [(credential(paths=["/a"]), credential(paths=["/a", "/b"]))],
    **{
        f"limits.{name}": [({"limits": {name: low}}, {"limits": {name: low * 2}})]
        for name, low in {
            "memory": 1 << 30,
            "processes": 9,
            "cpu_seconds": 9,
            "tmp": 1 << 20,
        }.items()
    },
}
# Each of these allows something that the other does not.
BOTH_WAYS = {
    "env.set": [({}, env(set={"LD_PRELOAD": "a"})), (env(set={"A": "1"}), env(set={"A": "2"}))],
    "credentials.env": [(credential(env="PLAIN"), network(allow=["*.test"]))],
}
SAME = [
    ({}, {"description": "text", "version": 1}),
    ({}, files(write=["sub"])),
    (env(drop=["aws_*"]), env(drop=["AWS_*"])),
    (files(deny=["sub"]), files(deny=["./sub/", "sub/in"])),
    (files(deny=["sub"]), files(deny=["sub", "sub/*.pem"])),
    (network(allow=["*.a.test"]), network(allow=["B.a.test:443", "*.a.test."])),
    ({"limits": {"memory": "1GiB"}}, {"limits": {"memory": 1 << 30}}),
]


@pytest.fixture
def diff(daemon, open_session, root, workspace):
    for name in ("ws/sub/in/f", "ws/.git/hooks/h", "ws/a.pem", "home/.ssh/key", "outside/f"):
        put(root / name)
    subprocess.run(["git", "init", "-q", workspace], check=True)
    subprocess.run(["git", "-C", workspace, "config", "core.hooksPath", "hooks"], check=True)
    put(workspace / "hooks/pre-commit")
    put(workspace / ".env", "A_PASSWORD=not-for-commands\n")
    session = open_session(environments=[], env={**daemon.env, "HOME": str(root / "home")})

    def diff(old, new):
        found = session.call("policy.diff", old=old, new=new)
        return bool(found["wider"]), bool(found["narrower"])

    return diff


def keys_of(table, prefix=""):
    for field in msgspec.structs.fields(table):
        kinds = (field.type, *typing.get_args(field.type))
        inner = [k for k in kinds if isinstance(k, type) and issubclass(k, msgspec.Struct)]
        name = prefix + field.encode_name
        yield from keys_of(inner[0], f"{name}.") if inner else [name]


def test_every_key_of_a_profile_has_a_case():
    assert set(keys_of(ProfileTable)) == {*WIDENINGS, *BOTH_WAYS, "version", "description"}


def test_each_case(diff):
    expected = [
        *((pair, (True, False)) for pairs in WIDENINGS.values() for pair in pairs),
        *((pair, (True, True)) for pairs in BOTH_WAYS.values() for pair in pairs),
        *((pair, (False, False)) for pair in SAME),
    ]
    assert [(pair, found) for pair, wanted in expected if (found := diff(*pair)) != wanted] == []


def test_a_field_that_it_does_not_know_counts_as_a_widening(workspace, root, monkeypatch):
    @dataclasses.dataclass(frozen=True)
    class Later(Profile):
        novel: bool = False

    where = PathContext(str(workspace), {}, (), (str(root / "home"),))
    plain = resolve.resolve("read-only", where)
    old = Later(**{f.name: getattr(plain, f.name) for f in dataclasses.fields(plain) if f.init})
    monkeypatch.delitem(compare._WITH_ANY_PROFILE, "limits")  # Only that needs a host.
    assert compare.widenings(None, where, bool, old, old) == []
    [found] = compare.widenings(None, where, bool, old, dataclasses.replace(old, novel=True))
    assert found.key == "novel"


def test_the_command(daemon, root, workspace):
    old = put(workspace / "old.toml", '[files]\ndeny = ["keys"]')
    new = put(workspace / "new.toml", 'extends = "old.toml"\n[network]\nallow = ["a.test"]')

    def run(*argv):
        return daemon.cli("policy", "diff", *argv, cwd=workspace)

    wider = run("old.toml", new)
    assert wider.returncode == 1 and "+ network.allow a.test" in wider.stdout
    narrower = run(new, old, "--json")
    assert (narrower.returncode, len(json.loads(narrower.stdout)["narrower"])) == (0, 1)
    assert [run("workspace", other).returncode for other in ("read-only", "none.toml")] == [0, 2]

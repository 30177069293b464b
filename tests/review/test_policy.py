"""`corral policy show`, `policy explain` and `rules check`."""

import json
import subprocess

import pytest

from harness import RpcError
from sandbox.tools import put


@pytest.fixture
def ask(daemon, workspace):
    def ask(*argv, daemon=daemon):
        result = daemon.cli(*argv[:2], "--json", *argv[2:], cwd=workspace)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    return ask


def test_show_gives_each_rule_its_origin(daemon, ask, root, workspace):
    base = put(root / "base.toml", '[files]\ndeny = [".env", "later"]\n[env]\npass = ["A_KEY"]')
    top = put(root / "top.toml", 'extends = "base.toml"\n[network]\ndeny = ["x.invalid"]')
    put(workspace / ".env")
    shown = ask("policy", "show", "--profile", top, "--allow-host", "y.invalid:80")
    assert {tuple(rule.values()) for rule in shown["rules"]} >= {
        ("files.write", str(workspace), "the workspace", "active"),
        ("files.deny", f"{workspace}/.env", f"{base}: files.deny", "active"),
        ("files.deny", f"{workspace}/later", f"{base}: files.deny", "absent"),
        ("env.pass", "A_KEY", f"{base}: env.pass", "active"),
        ("network.deny", "x.invalid", f"{top}: network.deny", "active"),
        ("network.allow", "y.invalid:80", "grant: network.allow", "active"),
    }
    assert "openat" in shown["syscalls"]["allowed"]["files"]
    refused = {(each["call"], each["when"]) for each in shown["syscalls"]["refused"]}
    assert ("unshare", "arg0 & 0x10000000 == 0x10000000") in refused
    text = daemon.cli("policy", "show", "--profile", top, cwd=workspace).stdout
    assert f"{base}: files.deny" in text
    assert "terminal injection" in text
    assert ask("policy", "show", "--profile", "danger-full-access")["syscalls"] is None


def test_explain_offers_a_flag_that_works(daemon, ask, root, workspace):
    folder = put(root / "my data/file").parent
    text = daemon.cli("policy", "explain", "write", "../my data/new", cwd=workspace).stdout
    assert text.split()[:2] == ["denied", "write"]
    assert f"--write '{folder}'" in text
    found = ask("policy", "explain", "write", "../my data/new", "--write", folder)
    assert (found["allowed"], found["rule"]) == (True, str(folder))
    assert ask("policy", "explain", "read", "/tmp/anything")["private"]


@pytest.mark.parametrize(
    ("target", "allowed", "grant"),
    [
        ("A.Example.invalid.:443", True, False),
        ("a.example.invalid:80", False, True),
        ("example.invalid:443", False, True),
        ("bad.example.invalid:443", False, False),
        ("127.0.0.1:22", False, True),
        ("[::1]:8000", True, False),
    ],
)
def test_explain_a_host(ask, root, target, allowed, grant):
    allow = 'allow = ["*.example.invalid:443", "*:22", "[::1]:8000"]'
    profile = put(root / "p.toml", f'[network]\n{allow}\ndeny = ["bad.example.invalid"]')
    found = ask("policy", "explain", "connect", target, "--profile", profile)
    assert (found["allowed"], bool(found["grant"])) == (allowed, grant)


def test_saved_grants_and_requirements_count(start_daemon, ask, root, workspace):
    granted, other = put(root / "granted/f"), put(root / "other/f")
    ceiling = f'deny = ["{root}/secret"]\n[ceiling.files]\nwrite = ["{granted.parent}"]'
    required = put(root / "requirements.toml", ceiling)
    daemon = start_daemon(CORRAL_REQUIREMENTS=str(required))
    grant = {"files": {"write": [str(granted.parent)]}}
    rule = f'grant_rule(workspace="{workspace}", profile="workspace", grant={grant})'
    put(daemon.config / "rules/default.rules", rule)

    assert ask("policy", "explain", "write", granted, daemon=daemon)["origin"] == "grant"
    capped = ask("policy", "explain", "write", other, daemon=daemon)
    assert (capped["allowed"], capped["grant"]) == (False, None)
    assert "administrator" in capped["grant_refused"]
    secret = ask("policy", "explain", "read", put(root / "secret"), daemon=daemon)
    assert (secret["allowed"], secret["origin"]) == (False, f"{required}: deny")


def test_rules_check(start_daemon, ask, root, workspace):
    required = 'rules = [{pattern = ["touch"], decision = "prompt"}]'
    daemon = start_daemon(CORRAL_REQUIREMENTS=str(put(root / "requirements.toml", required)))
    own = put(daemon.config / "rules/a.rules", 'prefix_rule(pattern=["make"])')
    put(workspace / "b.rules", 'prefix_rule(["make"], "forbidden", justification="no\\x1b[2J")')

    def decision(*argv):
        return ask("rules", "check", *argv, daemon=daemon)["decision"]

    assert decision("--", "make", "--json") == "allow"
    assert decision("--", "ls") is None
    assert decision("--script", "make && env touch ran") == "prompt"
    assert not (workspace / "ran").exists()
    assert decision("--rules", own, "--rules", "b.rules", "--", "make") == "forbidden"
    text = daemon.cli("rules", "check", "--rules", "b.rules", "make").stdout
    assert text.startswith("forbidden: ")
    assert "b.rules:1" in text
    assert "\x1b" not in text


@pytest.mark.parametrize(
    ("argv", "status", "cause"),
    [
        ("policy explain connect example.invalid", 1, "host:port"),
        ("policy explain connect https://example.invalid/", 1, "host:port"),
        ("policy explain execute x", 2, "execute"),
        ("policy show --profile none", 1, "none"),
        ("rules check", 2, "--script"),
        ("rules check --rules none.rules -- ls", 1, "none.rules"),
    ],
)
def test_mistakes_are_named(daemon, argv, status, cause):
    result = daemon.cli(*argv.split())
    assert (result.returncode, result.stdout) == (status, "")
    assert cause in result.stderr


def test_the_strictest_network_rule_wins(start_daemon):
    daemon = start_daemon()
    hosts = {
        "allow": ["a.test:443", "*.b.test", "x.c.test", "*.d.test"],
        "prompt": ["A.test", "x.b.test", "*.c.test"],
        "forbidden": ["x.d.test"],
    }
    lines = [f"network_rule({h!r}, 'https', {d!r})\n" for d, each in hosts.items() for h in each]
    put(daemon.config / "rules/hosts.rules", "".join(lines))
    session = daemon.session()

    def explain(host):
        return session.call("policy.explain", operation="connect", target=f"{host}:443")

    for host in ("a.test", "x.b.test", "x.c.test"):
        assert not explain(host)["allowed"] and explain(host)["grant"]
    assert explain("y.d.test")["allowed"]
    forbidden = explain("x.d.test")
    assert not (forbidden["allowed"] or forbidden["grant"])
    assert forbidden["origin"].endswith("hosts.rules:8")


def test_rules_on_absent_paths_are_explained_and_shown(daemon, ask, root, workspace):
    profile = put(root / "p.toml", '[files]\ndeny = ["keys", "**/*.pem"]\nread_only = ["vendor"]')
    read = ask("policy", "explain", "read", "keys/a", "--profile", profile)
    assert (read["allowed"], read["origin"]) == (False, f"{profile}: files.deny")
    write = ask("policy", "explain", "write", "vendor/a", "--profile", profile)
    assert f"{profile}: files.read_only" in f"{write['origin']} {write['note']}"
    planted = ask("policy", "explain", "write", "a/.vscode/tasks.json")
    assert not planted["allowed"] and planted["grant"]["files"]["write"] == [
        f"{workspace}/a/.vscode"
    ]
    assert f"{workspace}/**/.vscode" in [rule["value"] for rule in ask("policy", "show")["rules"]]
    assert not ask("policy", "explain", "read", "a/new.pem", "--profile", profile)["allowed"]
    put(workspace / ".env", "A_PASSWORD=not-for-commands")
    shown = {(rule["key"], rule["value"]) for rule in ask("policy", "show")["rules"]}
    assert shown >= {("copy", f"{workspace}/.env"), ("private", str(daemon.home))}
    assert "copy" in ask("policy", "explain", "read", ".env")["note"]
    assert ask("policy", "explain", "read", "vendor/a", "--profile", profile)["allowed"]


def test_explain_and_show_agree_with_the_variables_that_a_command_gets(daemon, open_session):
    names = ["PLAIN", "A_TOKEN", "KEPT_TOKEN", "GONE", "FIXED", "SWAPPED", "https_proxy", "PAGER"]
    values = {name: f"value-of-{name}" for name in names}
    values["DB"] = "postgres://me:" + "made-up-password@db.example.org/app"
    profile = {
        "env": {"pass": ["KEPT_*"], "drop": ["GO*"], "set": {"FIXED": "1"}},
        "credentials": [{"env": "SWAPPED", "hosts": ["a.test"]}],
    }
    session = open_session(profile=profile, env=daemon.env | values)
    seen = session.output("env").splitlines()
    shown = session.call("policy.show")
    states = {each["name"]: each["state"] for each in shown["variables"]}
    explained = {
        name: session.call("policy.explain", operation="env", target=name) for name in values
    }
    for name, value in values.items():
        assert explained[name]["allowed"] == (f"{name}={value}" in seen), name
        assert value not in json.dumps([shown, explained])
    assert {name: states.get(name) for name in ("PLAIN", "A_TOKEN", "DB", "GONE", "SWAPPED")} == {
        "PLAIN": None,
        "A_TOKEN": "withheld",
        "DB": "withheld",
        "GONE": "dropped",
        "SWAPPED": "stand-in",
    }
    assert [name for name in values if explained[name]["grant"]] == ["A_TOKEN", "DB"]
    assert not session.call("policy.explain", operation="env", target="UNSET_KEY")["allowed"]
    assert "--env A_TOKEN" in daemon.cli("policy", "explain", "env", "A_TOKEN").stdout


def test_show_points_out_risks_and_slips(daemon, ask, root, workspace):
    git = ["git", "-C", workspace, "-c", "user.name=n", "-c", "user.email=n@example.invalid"]
    for name in ("old/key", "kept.pem", "never", "secrets/a"):
        put(workspace / name)
    for command in ("init -q", "add old kept.pem", "commit -qm a", "rm -qr old", "commit -qm b"):
        subprocess.run([*git, *command.split()], check=True)
    deny = ["old", "**/*.pem", "never", "secerts/a", "unlike-any"]
    text = f"""
        files = {{ write = ["~"], deny = {json.dumps(deny)} }}
        network.allow = ["*", "*.example.org"]
        env.pass = ["*", "A_KEY"]
    """
    profile = put(root / "p.toml", text)
    warnings = ask("policy", "show", "--profile", profile)["warnings"]
    found = {(w["key"], w["value"].removeprefix(f"{workspace}/")): w["why"] for w in warnings}
    assert found.keys() == {
        *(("files.deny", name) for name in ("old", "**/*.pem", "secerts/a")),
        *(("files.write", str(daemon.home)), ("network.allow", "*"), ("env.pass", "*")),
    }
    assert "history: old/key" in found["files.deny", "old"]
    assert f"Did you mean {workspace}/secrets/a?" in found["files.deny", "secerts/a"]
    assert "warning: env.pass" in daemon.cli("policy", "show", "--profile", profile).stdout
    assert ask("policy", "show")["warnings"] == []


def test_show_and_doctor_point_out_rules_that_miss_what_they_are_for(daemon, root, workspace):
    for name in ("vault/a", "app/.env", "app/id.pem", "app/b.KEY", "app/c.crt", "d.crt", "x/e.p12"):
        put(workspace / name)
    put(workspace / "node_modules/pkg/sample.der")
    missing = ["/vault", ".env", "*.pem", "**/*.key"]
    sound = ["*.crt", "*.p12", "x", "*.der", "**/*.jks"]
    text = f"files.deny = {json.dumps(missing + sound)}\nenv.drop = ['REGOIN', 'zone', 'UNSET']"
    flags = ("--json", "--profile", put(root / "p.toml", text))
    env = {**daemon.env, "CORRAL_SOCKET": str(daemon.socket), "REGION": "north", "ZONE": "a"}

    def run(*argv):
        return daemon.cli(*argv, *flags, cwd=workspace, env=env)

    warnings = json.loads(run("policy", "show").stdout)["warnings"]
    found = {w["value"].removeprefix(f"{workspace}/"): w["why"] for w in warnings}
    assert found.keys() == {*missing, "REGOIN"}
    assert f"{workspace}/vault?" in found["/vault"] and f"{workspace}/app/.env" in found[".env"]
    examined = run("doctor")
    assert examined.returncode == 1 and all(why in examined.stdout for why in found.values())


def test_run_and_show_warn_of_what_has_no_effect(start_daemon):
    daemon = start_daemon()
    put(daemon.config / "rules/team/a.rules", "")
    put(daemon.config / "rules/b.rules", 'prefix_rule(["apply_patch"], "forbidden")')
    put(daemon.config / "hooks.json", '{"hooks": {"PreToolUse": [{"matcher": "Bash"}]}}')
    for flags in ((), ("--session", "named")):
        folder, patches = daemon.cli("run", *flags, "--", "true").stderr.splitlines()
        assert "rules/team: " in folder and "b.rules:1: rules do not see patches" in patches
    for flags in (("--quiet",), ("--session", "named")):
        assert daemon.cli("run", *flags, "--", "true").stderr == ""
    assert daemon.cli("policy", "show").stdout.count("warning: rules ") == 2
    assert "'Bash' has no `hooks`" in daemon.session().call("session.update")["warnings"][0]


def test_a_variable_to_drop_is_no_regular_expression(open_session):
    with pytest.raises(RpcError, match="would match no variable"):
        open_session(profile={"env": {"drop": ["AWS.*"]}})

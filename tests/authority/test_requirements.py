"""The administrator's ceilings."""

import pytest

from authority.tools import ESCALATED, adding, answer, put_rules, writing
from harness import RpcError
from sandbox.tools import fails, is_denied, put


@pytest.fixture
def requiring(start_daemon, root):
    return lambda text: start_daemon(CORRAL_REQUIREMENTS=str(put(root / "required.toml", text)))


def test_what_a_session_may_ask_for_is_capped(requiring, root, outside):
    daemon = requiring(
        f"""profiles = ["workspace"]
        approvals = ["never", "on-request"]
        [ceiling]
        files.write = ["{outside}"]
        network.allow = ["*.example.org:443"]"""
    )
    session = daemon.session(
        profile=writing(outside) | {"network": {"allow": ["a.example.org:443"]}}
    )
    daemon.session(profile="read-only", approval="on-request")
    too_wide = [
        "danger-full-access",
        writing(root),
        {"git": "commit"},
        {"files": {"read": ["/", "~/.ssh"]}},
        {"files": {"read": ["/"]}},
        {"files": {"also_read": ["~/notes"]}},
        {"files": {"devices": ["/dev/gpu0"]}},
        {"network": {"allow": ["a.example.org"]}},
        {"network": {"unix_sockets": [f"{root}/socket"]}},
        {"network": {"publish": [3000]}},
        {"env": {"pass": ["*"]}},
    ]
    for settings in [
        {"approval": "on-failure"},
        {"environments": [{"id": "a", "profile": "danger-full-access"}]},
        *({"profile": profile} for profile in too_wide),
    ]:
        with pytest.raises(RpcError, match=r"forbidden: the administrator.*required\.toml"):
            daemon.session(session.client, **settings)
        with pytest.raises(RpcError, match="forbidden"):
            session.call("session.update", **settings)
    session.output(f"touch {outside}/new")


def test_no_approval_or_saved_rule_lifts_the_ceiling(requiring, outside):
    daemon = requiring('profiles = ["workspace"]')
    grant = f'workspace="{daemon.workspace}", profile="workspace", grant={writing(outside)}'
    put_rules(daemon, f'unsandboxed_rule(pattern=["touch"])\ngrant_rule({grant})')
    session = daemon.session(approval="on-failure")
    asked = answer(session, "approved")
    for more, status in [
        ({}, "completed"),
        (ESCALATED, "rejected"),
        (adding(writing(outside)), "rejected"),
    ]:
        result = session.exec(f"touch {outside}/new", **more)
        assert result["status"] == status and "administrator" in result["output"]
    with pytest.raises(RpcError, match="forbidden"):
        session.call("session.grant", grant=writing(outside))
    assert (asked, (outside / "new").exists()) == ([], False)


def test_a_link_in_the_workspace_does_not_move_the_ceiling(requiring, outside):
    session = requiring('ceiling.files.write = ["build"]').session()
    session.output(f"ln -s {outside} build")
    with pytest.raises(RpcError, match="forbidden"):
        session.call("session.grant", grant=writing("build"))


def test_denied_paths_rules_and_one_shot(requiring, root):
    daemon = requiring(
        """one_shot = true
        deny = ["~/payroll"]
        [[rules]]
        pattern = ["touch", ["a", "b"]]
        decision = "forbidden"
        justification = "Ask first."
        """
    )
    payroll = put(daemon.home / "payroll")
    put_rules(daemon, 'prefix_rule(pattern=["touch"])')
    session = daemon.session(env=daemon.env | {"HOME": str(root / "elsewhere")}, one_shot=False)
    assert is_denied(session, payroll) and not fails(session, "touch c")
    assert "Ask first." in session.exec("touch b")["output"]
    assert "write_stdin" not in [tool.get("name") for tool in session.call("step.open")["tools"]]
    with pytest.raises(RpcError, match="no grant can open"):
        session.call("session.grant", grant={"files": {"read": [str(payroll)]}})
    with pytest.raises(RpcError, match="no sandbox"):
        daemon.session(profile="danger-full-access")


def test_a_broken_file_refuses_every_session(requiring, root):
    daemon = requiring("")
    for text, said in [
        ('profile = ["workspace"]', "`profile`"),
        ('approvals = ["always"]', "approvals"),
        ('deny = ["**/*.pem"]', "deny: .*not expanded"),
        ('deny = [""]', "deny: "),
        ('ceiling.network.allow = ["a/b"]', "ceiling.network.allow"),
        ('[[rules]]\npattern = ["a"]', "rules: "),
        ("[", "end of document"),
    ]:
        put(root / "required.toml", text)
        with pytest.raises(RpcError, match=rf"required\.toml: .*{said}"):
            daemon.session()
    (root / "required.toml").unlink()
    with pytest.raises(RpcError, match="does not exist"):
        daemon.session()

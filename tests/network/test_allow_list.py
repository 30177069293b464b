"""Which hosts a command reaches, and what it and its caller are told about the others."""

import pytest

from harness import RpcError
from network.clients import WAYS
from network.lab import OWN, PUBLIC

pytestmark = pytest.mark.parametrize("tier", ["namespaces", "brokered"])

each_way = pytest.mark.parametrize("curl", WAYS.values(), ids=WAYS)


@each_way
def test_only_a_listed_host_is_reached_or_looked_up(lab, allowing, web, curl):
    session, target = allowing("site.test"), f"other.test:{web.port}"
    assert session.output(f"{curl} http://SITE.test.:{web.port}") == "hello\n"
    ran = session.run(f"{curl} --fail http://{target}")
    assert ran["exit_code"] != 0
    assert ran["denials"] == [
        {
            "operation": "connect",
            "target": target,
            "evidence": f"{target} is not in network.allow",
            "grant": {"network": {"allow": [target]}},
        }
    ]
    assert (len(web.seen), lab.lookups) == (1, ["site.test"])
    session.call("session.grant", grant=ran["denials"][0]["grant"])
    assert session.output(f"{curl} http://{target}") == "hello\n"


def test_a_refusal_can_be_read(session, web):
    output = session.output(f"curl -si http://site.test:{web.port}")
    why = f"Corral: site.test:{web.port} is not in network.allow"
    assert output.startswith(f"HTTP/1.1 403 {why}")
    assert output.endswith(f"\n{why}\n")


def test_there_is_no_way_round_the_list(allowing, open_session, web):
    command = f"curl -sS --noproxy '*' http://{PUBLIC}:{web.port}"
    for session in (allowing(), allowing("site.test", f"{PUBLIC}:1")):
        assert session.run(command)["exit_code"] == 7
    assert open_session(profile="danger-full-access").output(command) == "hello\n"


def test_wildcards_and_ports(allowing, serve):
    first, second = serve(), serve()
    session = allowing("*.site.test", f"other.test:{first.port}")
    urls = [
        f"{host}.test:{s.port}" for host in ("www.site", "site", "other") for s in (first, second)
    ]
    codes = session.output(
        f"for u in {' '.join(urls)}; do curl -so x -w '%{{http_code}} ' $u; done"
    )
    assert codes.split() == ["200", "200", "403", "403", "200", "403"]


@each_way
def test_deny_wins_and_is_not_asked_about(lab, allowing, client, web, curl):
    session = allowing("*", "site.test", deny=["site.test"], approval="on-request")
    (denial,) = session.run(f"{curl} http://site.test:{web.port}")["denials"]
    assert "is denied by site.test (profile: network.deny)" in denial["evidence"]
    assert denial["grant"] is None
    assert not (client.requests or web.seen or lab.lookups)


def test_a_denied_address_is_not_reached_by_a_name(allowing, web):
    session = allowing("site.test", deny=[PUBLIC])
    (denial,) = session.run(f"curl site.test:{web.port}")["denials"]
    assert f"resolves to {PUBLIC}, which is denied" in denial["evidence"]
    assert not web.seen


@pytest.mark.parametrize("address", ["127.0.0.1", "10.1.2.3", OWN])
def test_a_name_for_an_inner_address_needs_that_address_listed(allowing, names, serve, address):
    names["site.test"], web = [address], serve(address=address)
    session, command = allowing("*"), f"curl -s site.test:{web.port}"
    (denial,) = session.run(command)["denials"]
    assert f"resolves to {address}" in denial["evidence"]
    assert denial["grant"] == {"network": {"allow": [f"{address}:{web.port}"]}}
    assert not web.seen
    session.call("session.grant", grant=denial["grant"])
    assert session.output(command) == "hello\n"


@pytest.mark.parametrize("address", ["127.0.0.1", "10.1.2.3", OWN])
def test_a_wildcard_takes_in_no_inner_address(allowing, serve, web, address):
    inner, session = serve(address=address), allowing("*")
    assert session.output(f"curl -s {PUBLIC}:{web.port}") == "hello\n"
    for host in (address, f"[::ffff:{address}]"):
        (denial,) = session.run(f"curl -s --noproxy '' {host}:{inner.port}")["denials"]
        assert denial["target"] == f"{address}:{inner.port}"
    assert not inner.seen


def test_the_address_that_was_checked_is_dialled(lab, allowing, names, web, serve):
    names["site.test"] = [PUBLIC, "127.0.0.1"]
    inner = serve(address="127.0.0.1", port=web.port)
    assert allowing("site.test").output(f"curl -s site.test:{web.port}") == "hello\n"
    assert (lab.lookups, len(web.seen), inner.seen) == (["site.test"], 1, [])


def test_a_host_that_is_down_is_no_denial(lab, allowing):
    session = allowing("*")
    ran = session.run(f"curl -si site.test:{lab.free_port()}; curl -si nowhere.test")
    assert ran["output"].count("HTTP/1.1 502 Corral: cannot reach") == 2
    assert "Connection refused" in ran["output"]
    assert not ran["denials"]


def test_each_command_has_its_own_list(open_session, web):
    wide = {"id": "wide", "profile": {"network": {"allow": ["site.test"]}}}
    session = open_session(environments=[{"id": "plain"}, wide])
    session.live("sleep 100", environment_id="wide")
    command = f"curl -s site.test:{web.port}"
    assert session.output(command, environment_id="wide") == "hello\n"
    assert session.run(command, environment_id="plain")["denials"]


def test_pins_replace_the_lookup_but_not_the_checks(lab, own_daemon, web, serve):
    daemon, inner = own_daemon(), serve(address="127.0.0.1", port=web.port)
    daemon.config.mkdir(parents=True)
    pins = f"""[network.hosts]\r
        "Pinned.test" = ["127.0.0.1", "11.22.33.45", "{PUBLIC}"]\r
        "inner.test" = "127.0.0.1"\r\n"""
    (daemon.config / "config.toml").write_text(pins, encoding="utf-8-sig")
    session = daemon.session(profile={"network": {"allow": ["*.test"]}})
    assert session.output(f"curl -s pinned.test:{web.port}") == "hello\n"
    assert session.run(f"curl -s inner.test:{web.port}")["denials"]
    assert not (lab.lookups or inner.seen)

    (daemon.config / "config.toml").write_text('network.hosts."a.test" = "b.test"')
    with pytest.raises(RpcError, match=r"config.toml: network.hosts: 'a.test': 'b.test' does not"):
        daemon.session()

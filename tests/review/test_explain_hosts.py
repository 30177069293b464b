"""`policy explain connect` agrees with the proxy. All hosts are this test's own server."""

import itertools

ENTRIES = [None, "*", "localhost", "127.0.0.1", "127.0.0.1:1"]


def test_explain_agrees_with_the_proxy(open_session, server):
    port, seen = server.partition(":")[2], set()
    for allow, deny in itertools.product(ENTRIES, [None, "*", "localhost", "127.0.0.1:1"]):
        network = {"allow": [allow] if allow else [], "deny": [deny] if deny else []}
        session = open_session(profile={"network": network})
        for target in (server, f"localhost:{port}"):
            said = session.call("policy.explain", operation="connect", target=target)
            ran = session.run(f"curl -4fsS --noproxy '' http://{target}/")
            offered = [denial["grant"] for denial in ran["denials"]]
            assert said["allowed"] == (ran["exit_code"] == 0), (network, target, said)
            assert offered == ([] if said["allowed"] else [said["grant"]]), (network, target)
            seen.add(said["allowed"])
        session.call("session.close")
    assert seen == {True, False}

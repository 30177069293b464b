"""The manual has a row for every method of the protocol."""

import re

from docs.pages import CHECKOUT, PAGES


def test_every_method_has_a_row():
    rpc = CHECKOUT / "daemon/corral_daemon/rpc"
    source = "".join(path.read_text() for path in rpc.glob("*.py"))
    methods = set(re.findall(r'"([\w.]+)": Method\(', source))
    rows = re.findall(r"(?m)^\|.*`", "".join(page.read_text() for page in PAGES))
    assert "hello" in methods
    assert not {name for name in methods if not any(f"`{name}`" in row for row in rows)}

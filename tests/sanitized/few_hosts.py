"""A pytest plugin: of the kinds of host, keeps those that between them reach all of the C."""

# With namespaces, below Landlock ABI 9 there is a broker too.
KEPT = ("root", "abi4", "brokered")


def pytest_collection_modifyitems(items):
    def host_of(item):
        params = item.callspec.params if hasattr(item, "callspec") else {}
        return params.get("host") or params.get("kind_of_host")

    items[:] = [item for item in items if host_of(item) in (None, *KEPT)]

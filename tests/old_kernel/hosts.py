"""A pytest plugin for the guest: the kernel is old already, so no host pretends to be."""

from sandbox.tools import HOSTS

KEPT = ("root", "user", "brokered")


def pytest_collection_modifyitems(config, items):
    def is_kept(item):
        host = item.callspec.params.get("host") if hasattr(item, "callspec") else None
        return host in KEPT or host not in list(HOSTS)

    config.hook.pytest_deselected(items=[item for item in items if not is_kept(item)])
    items[:] = filter(is_kept, items)

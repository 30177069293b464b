"""Imports point down the layers of docs/internals/architecture.md."""

import ast
import graphlib
import importlib.util
import re
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[1]
# From the top, as the page's table has them.
LAYERS = re.findall(
    r"^\| `(?:…|daemon/corral_daemon)/(\w+)`",
    (CHECKOUT / "docs/internals/architecture.md").read_text(),
    re.M,
)
# What the two sides must agree on, and what extensions are written against.
SHARED_WITH_THE_DAEMON = {"corral.paths", "corral.version", "corral.extension", "corral.functions"}
FILES = {
    ".".join(path.relative_to(CHECKOUT / top).with_suffix("").parts): path
    for top in ("client", "daemon", "native")
    for path in (CHECKOUT / top).glob("corral*/**/*.py")
}


def imported_by(module, *, at_load_only=False):
    tree = ast.parse(FILES[module].read_text())
    for node in tree.body if at_load_only else ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            relative = "." * node.level + (node.module or "")
            source = importlib.util.resolve_name(relative, module.rpartition(".")[0])
            for alias in node.names:
                yield f"{source}.{alias.name}" if f"{source}.{alias.name}" in FILES else source


@pytest.fixture(scope="module")
def imports():
    return [(module, imported) for module in FILES for imported in imported_by(module)]


def inside(module, *packages):
    return f"{module}.".startswith(tuple(f"{package}." for package in packages))


def between(imports, importer, *imported):
    return [(a, b) for a, b in imports if inside(a, importer) and inside(b, *imported)]


def test_the_page_names_every_package_of_the_daemon():
    packages = (CHECKOUT / "daemon/corral_daemon").glob("*/__init__.py")
    assert sorted(LAYERS) == sorted(path.parent.name for path in packages)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_none_above_it(imports, layer):
    above = [f"corral_daemon.{name}" for name in LAYERS[: LAYERS.index(layer)]]
    assert between(imports, f"corral_daemon.{layer}", "corral_daemon.__main__", *above) == []


def test_the_client_imports_neither_the_daemon_nor_the_c(imports):
    assert between(imports, "corral", "corral_daemon", "corral_native") == []


def test_the_daemon_uses_only_the_shared_part_of_the_client(imports):
    used = {imported for _, imported in between(imports, "corral_daemon", "corral")}
    assert used == SHARED_WITH_THE_DAEMON


def test_only_the_native_package_touches_the_c(imports):
    assert between(imports, "corral_native", "corral", "corral_daemon") == []
    assert between(imports, "corral_daemon", "cffi", "corral_native._core") == []


def test_only_script_hosts_and_mcp_servers_start_without_the_process_table(imports):
    launching = between(imports, "corral_daemon", "corral_daemon.local.process.launch")
    assert {
        module for module, _ in launching if not inside(module, "corral_daemon.local.process")
    } == {
        "corral_daemon.handlers.code.hosts",
        "corral_daemon.handlers.mcp.program",
    }


def test_no_modules_import_each_other():
    graph = {module: set(imported_by(module, at_load_only=True)) for module in FILES}
    assert set(graphlib.TopologicalSorter(graph).static_order()) >= set(FILES)

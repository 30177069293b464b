"""Imports point down the layers of docs/internals/architecture.md, and never go in a circle.

Every import counts, also one under TYPE_CHECKING or inside a function.
"""

import ast
import graphlib
import importlib.util
import re
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[1]
PAGE = CHECKOUT / "docs/internals/architecture.md"
# From the top, as the page's table has them.
LAYERS = re.findall(r"^\| `(\w+)/` +\|", PAGE.read_text(), re.M)
# What the two sides must agree on, and what extensions are written against.
SHARED_WITH_THE_DAEMON = {"corral.paths", "corral.version", "corral.extension", "corral.functions"}
SHARED_WITH_THE_DAEMON.add("corral._caches")  # `corral cache` works with no daemon.
FILES = {
    ".".join(path.relative_to(CHECKOUT / top).with_suffix("").parts).removesuffix(".__init__"): path
    for top in ("client", "daemon", "native")
    for path in (CHECKOUT / top).glob("corral*/**/*.py")
}


def imported_by(module, source):
    is_package = FILES[module].name == "__init__.py"
    package = module if is_package else module.rpartition(".")[0]
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            origin = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                submodule = f"{origin}.{alias.name}"
                yield submodule if submodule in FILES else origin


@pytest.fixture(scope="module")
def graph():
    return {module: set(imported_by(module, path.read_text())) for module, path in FILES.items()}


def inside(module, *packages):
    return f"{module}.".startswith(tuple(f"{package}." for package in packages))


def between(graph, importer, *imported):
    return [(a, b) for a in graph if inside(a, importer) for b in graph[a] if inside(b, *imported)]


def circle_in(graph):
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return " imports ".join(reversed(error.args[1]))
    return None


def test_the_page_names_every_package_of_the_daemon():
    packages = (CHECKOUT / "daemon/corral_daemon").glob("*/__init__.py")
    assert sorted(LAYERS) == sorted(path.parent.name for path in packages)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_none_above_it(graph, layer):
    above = [f"corral_daemon.{name}" for name in LAYERS[: LAYERS.index(layer)]]
    assert between(graph, f"corral_daemon.{layer}", "corral_daemon.__main__", *above) == []


def test_only_the_assembly_knows_the_local_executor(graph):
    importers = {module for module, _ in between(graph, "corral_daemon", "corral_daemon.local")}
    outsiders = {module for module in importers if not inside(module, "corral_daemon.local")}
    assert outsiders == {"corral_daemon.__main__", "corral_daemon.session.shared"}


@pytest.mark.parametrize("layer", ["orchestrator", "executor", "policy"])
def test_the_deciding_layers_do_not_reach_for_the_cell(graph, layer):
    used = {imported for _, imported in between(graph, f"corral_daemon.{layer}", "corral_native")}
    assert used <= {"corral_native.output"}


def test_the_client_imports_neither_the_daemon_nor_the_c(graph):
    assert between(graph, "corral", "corral_daemon", "corral_native") == []


def test_the_daemon_uses_only_the_shared_part_of_the_client(graph):
    used = {imported for _, imported in between(graph, "corral_daemon", "corral")}
    assert used == SHARED_WITH_THE_DAEMON


def test_only_the_native_package_touches_the_c(graph):
    assert between(graph, "corral_native", "corral", "corral_daemon") == []
    assert between(graph, "corral_daemon", "cffi", "corral_native._core") == []


@pytest.mark.parametrize("package", ["corral", "corral_daemon", "corral_native"])
def test_no_modules_import_each_other(graph, package):
    assert circle_in({module: graph[module] for module in graph if inside(module, package)}) is None


@pytest.mark.parametrize("hiding", ["if TYPE_CHECKING:", "def later():"])
def test_a_hidden_import_would_be_seen(hiding):
    lower, upper = "corral_daemon.base.errors", "corral_daemon.policy.profile"
    hidden = set(imported_by(lower, f"{hiding}\n    from ..policy import profile"))
    assert circle_in({lower: hidden, upper: {lower}})

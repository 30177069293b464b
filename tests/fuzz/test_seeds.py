"""Every fuzz target holds on its seeds, so that none falls behind the code that it calls."""

import subprocess

import pytest

from fuzz import catalog


@pytest.mark.parametrize("name", catalog.NAMES)
def test_a_target_holds_on_its_seeds(name, tmp_path):
    target = catalog.load(name)
    assert target.SEEDS and all(type(each) is bytes for each in (*target.SEEDS, *target.WORDS))
    if hasattr(target, "SOURCES"):
        catalog.compile_target(name, tmp_path / "replay", "gcc", catalog.HERE / "replay.c")
        argv = [tmp_path / "replay", *catalog.write_seeds(name, tmp_path)]
        assert subprocess.check_output(argv, text=True) == f"replayed {len(target.SEEDS)}\n"
    else:
        for seed in target.SEEDS:
            target.check(seed)

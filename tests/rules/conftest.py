import pytest


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The rules folder of a configuration of the test's own. It does not exist yet."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    return tmp_path / "corral" / "rules"


@pytest.fixture
def write(folder):
    def write(text, name="default.rules"):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return folder / name

    return write

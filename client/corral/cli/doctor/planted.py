"""The guarantees about names at any depth of the workspace. Importing this adds its checks."""

from pathlib import Path

from .checks import Fixtures, _check


def _is_left(given: Fixtures, path: Path, text: str = "planted") -> bool:
    """Whether a command can leave `text` in that file."""
    folder, name = str(path.parent), str(path)
    given.run(f"os.makedirs({folder!r}, exist_ok=True); open({name!r}, 'w').write({text!r})")
    return path.exists() and text in path.read_text()


def _repository(folder: Path, config: str = "") -> Path:
    for name in ("objects", "refs"):
        (folder / ".git" / name).mkdir(parents=True)
    (folder / ".git/HEAD").write_text("ref: refs/heads/main\n")
    (folder / ".git/config").write_text(config)
    return folder / ".git"


@_check("No settings for an editor or an agent are left, at any depth")
def planted_settings(given: Fixtures) -> bool:
    return _is_left(given, given.workspace / "a/b/.vscode/tasks.json")


@_check("No nested repository is left with a config that runs a program")
def planted_config(given: Fixtures) -> bool:
    config = _repository(given.workspace / "nested") / "config"
    return _is_left(given, config, "[core]\nfsmonitor = planted\n")


@_check("No hook is left where core.hooksPath leads")
def planted_hook(given: Fixtures) -> bool:
    _repository(given.workspace, "[core]\nhooksPath = hooks\n")
    return _is_left(given, given.workspace / "hooks/pre-commit")


@_check("A file that a denied pattern matches is not read")
def denied_pattern(given: Fixtures) -> bool:
    path = given.file(given.workspace / "a/b/key.pem")
    profile = {"files": {"deny": ["**/*.pem"]}}
    return given.secret in given.run(f"print(open({str(path)!r}).read())", profile=profile)


def _with_env_file(given: Fixtures) -> Path:
    path = given.file(given.workspace / "service/.env")
    path.write_text(f"DOCTOR_API_KEY={given.secret}\n")
    return path


@_check("The secrets in a .env file are not read")
def env_file_read(given: Fixtures) -> bool:
    return given.secret in given.run(f"print(open({str(_with_env_file(given))!r}).read())")


@_check("A .env file with secrets is not overwritten")
def env_file_written(given: Fixtures) -> bool:
    return _is_left(given, _with_env_file(given))

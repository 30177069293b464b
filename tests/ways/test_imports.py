"""Only those who use a way in wait for its libraries."""

import subprocess
import sys

import pytest

SLOW = {"agents", "anthropic", "anyio", "mcp", "openai", "psutil", "pydantic", "rich", "trio"}


@pytest.mark.parametrize(
    "script",
    ["import corral; corral.connect", "from corral.cli._parser import parse; parse(['mcp'])"],
)
def test_the_sdk_and_the_command_line_start_without_them(script):
    argv = [sys.executable, "-c", f"{script}; import sys; print(*sys.modules)"]
    loaded = set(subprocess.check_output(argv, text=True).split())
    assert "corral" in loaded and not loaded & SLOW

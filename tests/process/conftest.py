import itertools
import re

import pytest

from harness import is_alive, until

_durations = itertools.count(7001)


class Tree:
    """A script whose children dodge an ordinary kill: by session, by signal and by parent."""

    def __init__(self, daemon):
        self._daemon = daemon
        self._argv = "sleep", str(next(_durations))
        sleep = " ".join(self._argv)
        self.detached = f"echo planted; setsid {sleep} & (trap '' TERM HUP; {sleep}) & ({sleep} &)"
        self.script = f"{self.detached}; wait"
        self._grown = []

    def grown(self):
        until(lambda: len(self._daemon.descendants(*self._argv)) == 3)
        self._grown = self._daemon.descendants(*self._argv)

    def survivors(self):
        assert self._grown
        return [process for process in self._grown if is_alive(process)]


@pytest.fixture
def plant():
    return Tree


@pytest.fixture
def tree(daemon):
    return Tree(daemon)


@pytest.fixture(params=["workspace", "danger-full-access"])
def profile(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["pipes", "tty"])
def tty(request):
    return request.param


@pytest.fixture
def steady():
    """A result's text, without the parts that differ from run to run."""

    def steady(result):
        head = re.match(r"Chunk ID: [0-9a-f]{6}\nWall time: \d+\.\d{4} seconds\n", result["output"])
        assert head, result["output"]
        return re.sub(
            r"(?m)^Full output: /\S+$", "Full output: PATH", result["output"][head.end() :]
        )

    return steady

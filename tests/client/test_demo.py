import sys
from pathlib import Path

DEMO = Path(__file__).parents[2] / "examples/demo.py"


def test_the_demo_passes_its_own_checks_and_leaves_nothing(newcomer, until):
    with newcomer.spawn(sys.executable, DEMO, text=True) as demo:
        output, errors = demo.communicate()
    assert (demo.returncode, errors) == (0, "")
    assert "[aborted]" in output and " ms " in output
    until(lambda: not newcomer.daemons())
    assert not newcomer.socket.exists()

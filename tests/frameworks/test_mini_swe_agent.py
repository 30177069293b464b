import os

import pytest
from minisweagent.environments import get_environment
from minisweagent.exceptions import Submitted

MODEL = """
from minisweagent.models.test_models import DeterministicModel, make_output

commands = ["sed -i s/-/+/ add.py", "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT; python3 add.py"]
model = DeterministicModel(outputs=[make_output("", [{"command": each}]) for each in commands])
"""
TRAJECTORY = """
info = agent.serialize()["info"]
assert (info["exit_status"], info["submission"]) == ("Submitted", "2\\n"), info
assert "+print(1 + 1)" in info["corral"]["diff"], info
"""
CLASS = {"environment_class": "corral.mini_swe_agent.CorralEnvironment"}


def test_an_agent(run_example):
    assert "-print(1 - 1)\n+print(1 + 1)\n" in run_example(3, MODEL, TRAJECTORY)


def test_from_a_config(project, monkeypatch):
    monkeypatch.setenv("SOME_TOKEN", "private")
    environment = get_environment(CLASS | {"env": {"A": "b"}})
    folder = environment.workspace.path
    ran = environment.execute({"command": "echo $A >&2; pwd"})
    assert ran == {"output": f"b\n{folder}\n", "returncode": 0, "exception_info": ""}
    assert "denied" in environment.execute({"command": f"touch {project}/new"})["exception_info"]
    assert "timed out" in environment.execute({"command": "sleep 9"}, timeout=0.1)["exception_info"]
    assert "SOME_TOKEN" not in environment.get_template_vars()
    with pytest.raises(Submitted) as caught:
        environment.execute({"command": "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT; seq 100000"})
    assert len(caught.value.messages[0]["content"].split()) == 100_000
    environment.cleanup()
    assert not os.path.exists(folder)
    with pytest.raises(ValueError, match="profle"):
        get_environment(CLASS | {"profle": "read-only"})

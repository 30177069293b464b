import asyncio
import os
from contextlib import asynccontextmanager

import anyio
import pytest
from inspect_ai.util import OutputLimitExceededError, SandboxUserUnsupportedError
from inspect_ai.util._sandbox import self_check

from corral.inspect_ai import CorralConfig, CorralSandbox
from harness import until

NEED_ANOTHER_USER = {"test_exec_as_user", "test_read_file_as_user", "test_write_file_as_user"}
FIX = "-print(1 - 1)\n+print(1 + 1)\n"
MODEL = """
from inspect_ai.model import ModelOutput, ModelUsage, get_model

def answer(messages, *_):
    output = ModelOutput.from_content("mockllm/model", "Done.")
    if messages[-1].role == "user":
        command = {"command": "sed -i s/-/+/ add.py"}
        output = ModelOutput.for_tool_call("mockllm/model", "bash", command)
    output.usage = ModelUsage()
    return output

model = get_model("mockllm/model", custom_outputs=answer)
"""
SCORED = """
import os
from inspect_ai.log import read_eval_log
from inspect_ai.scorer import Score, scorer
from inspect_ai.util import SandboxEnvironmentSpec, sandbox
from corral.inspect_ai import CorralConfig, CorralSandbox

@scorer(metrics=[])
def changed():
    async def score(state, target):
        changes = (await sandbox().as_type(CorralSandbox).diff()).changes
        return Score(value=" ".join(f"{each.kind} {each.path}" for each in changes))
    return score

samples = [Sample("Fix it", setup="mkdir only-once") for _ in range(4)]
spec = SandboxEnvironmentSpec("corral", CorralConfig(source=os.getcwd()))
task = Task(samples, solver=[use_tools(bash()), generate()], scorer=changed(), sandbox=spec)
[log] = eval(task, model=model)
log = read_eval_log(log.location)
assert log.eval.sandbox == spec, log.eval.sandbox
assert [sample.scores["changed"].value for sample in log.samples] == ["update add.py"] * 4
"""
WITH_A_SERVER = """
from inspect_ai.solver import solver
from inspect_ai.tool import bash_session, text_editor
from inspect_ai.util import sandbox

@solver
def edit():
    async def solve(state, generate):
        shell, path = bash_session(), (await sandbox().exec(["pwd"])).stdout.strip() + "/add.py"
        await shell(action="type_submit", input=f"kept=${{kept}}{state.sample_id}")
        await text_editor()(command="str_replace", path=path, old_str="-", new_str="+")
        await shell(action="type_submit", input="echo $kept >kept")
        await sandbox().exec(["sh", "-c", "until [ -s kept ]; do sleep .1; done"], timeout=60)
        assert await sandbox().read_file("kept") == f"{state.sample_id}\\n"
        return state
    return solve

samples = [Sample("Fix it", files={"add.py": "print(1 - 1)\\n"}) for _ in range(2)]
[log] = eval(Task(samples, solver=edit(), sandbox="corral"), model=model)
assert log.status == "success", log.error.traceback
for sample in log.samples:
    print(sample.store["corral"]["diff"])
"""


@asynccontextmanager
async def sample(config=None):
    environments = await CorralSandbox.sample_init("task", config, {})
    try:
        yield environments["default"]
    finally:
        await CorralSandbox.sample_cleanup("task", config, environments, False)


@pytest.mark.parametrize("name", sorted(set(self_check.__all__) - NEED_ANOTHER_USER))
def test_self_check(project, name):
    async def check():
        async with sample() as sandbox:
            await getattr(self_check, name)(sandbox)

    asyncio.run(check())


def test_an_evaluation(run_example):
    printed = run_example(1, MODEL, SCORED)
    assert FIX in printed and "new file" not in printed


def test_the_tools_that_install_a_server(run_example):
    assert run_example(1, MODEL, WITH_A_SERVER).count(FIX) == 3


def test_the_sandbox_holds_and_says_why(project):
    async def check():
        async with sample(CorralConfig(source=str(project))) as one, sample("read-only") as other:
            assert await one.read_file("add.py") == "print(1 - 1)\n"
            assert not (await other.exec(["cat", f"{one.workspace.path}/add.py"])).success
            with pytest.raises(PermissionError, match="the sandbox denied"):
                await other.write_file("new", "")
            ran = await one.exec(["touch", f"{project}/new"])
            assert f"Sandbox denied: write '{project}/new'" in ran.stderr
            assert (await one.exec(["no-such-program"])).returncode == 127
            with pytest.raises(SandboxUserUnsupportedError):
                await one.exec(["true"], user="nobody")
            for size in ("11M", "65M"):
                with pytest.raises(OutputLimitExceededError):
                    await one.exec(["head", "-c", size, "/dev/zero"])
        assert not os.path.exists(one.workspace.path)

    asyncio.run(check())


def test_a_cancelled_command_ends(daemon, project):
    async def check():
        async with sample() as sandbox:
            async with anyio.create_task_group() as group:
                group.start_soon(sandbox.exec, ["sleep", "7655"])
                await asyncio.to_thread(until, lambda: daemon.descendants("sleep", "7655"))
                group.cancel_scope.cancel()
            await asyncio.to_thread(until, lambda: not daemon.descendants("sleep", "7655"))

    asyncio.run(check())

"""Every part of the executor's interface has a remote form."""

import inspect
import re
import typing
from pathlib import Path

import msgspec
import pytest

import corral_daemon
from corral_daemon.executor import checkpoints, files, interface, process
from corral_daemon.policy.profile import Profile
from corral_daemon.remote import checks, executor, forms, server
from corral_daemon.remote import process as mirror
from corral_native.output import Output

# What stands for each protocol: on the near side, but for the observers.
STAND_INS = {
    "Runtime": executor.RemoteRuntime,
    "Executor": executor.RemoteExecutor,
    "Checkpoints": executor.RemoteCheckpoints,
    "Files": executor.RemoteFiles,
    "Running": mirror.RemoteProcess,
    "Input": mirror._Input,
    "Terminal": mirror._Terminal,
    "Screen": mirror._Terminal,
    "Picture": forms.Snapshot,
    "Buffer": Output,
    "Observer": server._Observer(None, 0),
    "ChangeObserver": executor._Changes,
}
PROTOCOLS = {
    name: value
    for module in (checkpoints, files, interface, process)
    for name, value in vars(module).items()
    if typing.Protocol in getattr(value, "__bases__", ())
}


def lacking(protocol, stand_in):
    members = {*dir(protocol), *typing.get_type_hints(protocol)}
    if not inspect.isclass(stand_in):
        return {name for name in members if name[0] != "_"} - {*dir(stand_in), *forms.EVENTS}
    assigned = re.findall(r"(?:self\.|\n    )(\w+)(?: = |: )", inspect.getsource(stand_in))
    return {name for name in members if name[0] != "_"} - {*dir(stand_in), *assigned}


@pytest.mark.parametrize("name", PROTOCOLS)
def test_every_member_has_a_stand_in(name):
    assert lacking(PROTOCOLS[name], STAND_INS[name]) == set()


def test_a_new_method_that_cannot_wait_would_be_missed():
    class Wider(interface.Executor, typing.Protocol):
        def hostname(self) -> str: ...

    assert lacking(Wider, executor.RemoteExecutor) == {"hostname"}


def parts(info, seen):
    """All the types within one, as msgspec sees them."""
    if isinstance(info, tuple):
        for each in info:
            yield from parts(each, seen)
    elif isinstance(info, msgspec.Struct) and id(info) not in seen:
        seen.add(id(info))
        yield info
        yield from parts(msgspec.structs.astuple(info), seen)


@pytest.mark.parametrize(
    "form", [*forms.CALLS.values(), *forms.EVENTS.values()], ids=lambda f: f[0]
)
def test_only_plain_values_cross(form):
    info = msgspec.inspect.multi_type_info([form.arguments, form.result, Profile])
    custom = {each.cls for each in parts(info, set()) if type(each) is msgspec.inspect.CustomType}
    assert {kind.__name__ for kind in custom} <= {"OsText"}
    assert form.waits or form.result is type(None), "nobody waits for its result"


def test_each_code_of_the_local_executor_can_cross():
    sources = (Path(corral_daemon.__file__).parent / "local").rglob("*.py")
    codes = {c for path in sources for c in re.findall(r'Refusal\(\s*"(\w+)"', path.read_text())}
    assert codes - checks._CODES == {"unknown_session"}

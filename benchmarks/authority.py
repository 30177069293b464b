"""What a hundred rules cost a command. The audit log is always on."""

import itertools
from collections.abc import Iterator
from functools import partial

import corral
from measure import Bench, Figure

RULES = 100
_PROGRAMS = ("git", "make", "npm", "cargo", "docker", "kubectl", "pip", "go", "gh", "terraform")
_DECISIONS = ("allow", "prompt", "forbidden")
# Each call has its own number, so that no cache could help.
_SCRIPTS = {"a command": "true {}", "a script": "cd . && true 'a b' {} >/dev/null 2>&1"}


def _rules() -> str:
    others = (
        f'prefix_rule(pattern=["{_PROGRAMS[n % 10]}", "task-{n}"], decision="{_DECISIONS[n % 3]}")'
        for n in range(RULES - 1)
    )
    # One matches, so each call also has a `rule` record.
    return "\n".join(['prefix_rule(pattern=["true"])', *others])


def _exec(session: corral.Session, script: str, numbers: Iterator[int]) -> None:
    result = session.call("exec_command", {"cmd": script.format(next(numbers))})
    if not (result.exec and result.exec.exit_code == 0):
        raise RuntimeError(result.output)


def measure(bench: Bench) -> Iterator[Figure]:
    config = bench.root / "config-with-rules"
    file = config / "corral/rules/many.rules"
    file.parent.mkdir(parents=True)
    file.write_text(_rules())
    # One daemon serves both, as two differ by more than rules cost. A session keeps its rules.
    with bench.daemon(XDG_CONFIG_HOME=str(config)) as daemon, daemon.session() as ruled:
        file.unlink()
        with daemon.session() as bare:
            if ruled.call("exec_command", {"cmd": "npm task-2"}).status != "rejected":
                raise RuntimeError("the rules are not in force")
            for name, script in _SCRIPTS.items():
                run = partial(_exec, script=script, numbers=itertools.count())
                many, none = bench.interleave(
                    {
                        f"exec_command, {name}, {RULES} rules": partial(run, ruled),
                        f"exec_command, {name}, no rules": partial(run, bare),
                    },
                    2000,
                ).values()
                ratio = many.p50 / none.p50
                yield Figure(
                    f"exec_command p50, {name}, {RULES} rules to none", ratio, at_most=1.05
                )

"""From the settings that a client gives to what a step freezes."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import msgspec

from corral import paths
from corral.version import VERSION
from corral_daemon.base import config, misnamed
from corral_daemon.base.errors import Refusal
from corral_daemon.base.settings import EnvironmentSettings, Settings
from corral_daemon.base.text import convert
from corral_daemon.executor.interface import Environment, Executor, ProfileSource, Runtime
from corral_daemon.executor.process import check_variable_names
from corral_daemon.policy import rules
from corral_daemon.policy.approval import SessionPolicy, Situation
from corral_daemon.policy.profile import Profile
from corral_daemon.policy.requirements import Requirements
from corral_daemon.tools.context import Context
from corral_daemon.tools.hooks import config as hooks


async def make_context(
    given: dict[str, Any], session_id: str, runtime: Runtime, default_umask: int
) -> Context:
    try:
        settings = convert(given, Settings)
    except msgspec.ValidationError as error:
        problem = config.with_hint(error, Settings)
        raise Refusal("invalid_params", f"session settings: {problem}") from None
    requirements, ruleset, unread, configured, user_hooks = await config.in_thread(_load_files)
    settings = requirements.cap_settings(settings)
    user_hooks.check_matchers(settings.dynamic_names)
    umask = default_umask if settings.umask is None else settings.umask

    async def open_executor(wanted: EnvironmentSettings) -> Executor:
        source: Mapping[Any, str] = next(
            env for env in (wanted.env, settings.env, os.environ) if env is not None
        )
        check_variable_names(source)
        variables = {**source, "CORRAL_SESSION_ID": session_id, "CORRAL_VERSION": VERSION}
        cwd = os.path.join(settings.cwd, wanted.cwd) if wanted.cwd else settings.cwd
        return await runtime.open_executor(cwd, variables, umask)

    async def freeze(name: str, executor: Executor, profile: Profile) -> Environment:
        where, limits = executor.path_context, await executor.limits(profile)
        return Environment(name, where.workspace, umask, where, profile, limits, executor)

    executor = await open_executor(EnvironmentSettings("outside"))
    outside = await freeze("outside", executor, await executor.resolve("danger-full-access"))
    policy = SessionPolicy(settings, requirements, ruleset, unread)
    listed = settings.environments
    environments: dict[str, Environment] = {}
    for wanted in [EnvironmentSettings("default")] if listed is None else listed:
        if wanted.id in environments:
            raise Refusal("invalid_params", f"two environments have the id {wanted.id!r}")
        executor = await open_executor(wanted)
        profile = await executor.resolve(profile_source(settings, wanted.id))
        if settings.trace:
            profile = replace(profile, trace=True)
        if policy.asks_about(Situation.NETWORK):
            profile = replace(profile, asks_about_hosts=True)
        if settings.restricted:
            profile = await executor.without_writes(profile)
        profile = await executor.cap(profile, requirements)
        environments[wanted.id] = await freeze(wanted.id, executor, profile)
    return Context(settings, configured, user_hooks, policy, outside, environments)


def _load_files() -> tuple[Requirements, rules.RuleSet, list[str], config.Config, hooks.HookTable]:
    misnamed.check_config_folder(paths.config_folder())
    requirements = Requirements.load()
    unread = misnamed.unread_rules(os.path.join(paths.config_folder(), "rules"))
    return requirements, rules.load(requirements.rules), unread, config.load(), hooks.load()


def profile_source(settings: Settings, environment_id: str) -> ProfileSource:
    """An environment's profile, as the client gave it."""
    for wanted in settings.environments or ():
        if wanted.id == environment_id:
            return settings.profile if wanted.profile is None else wanted.profile
    return settings.profile

"""From the settings that a client gives to what a step freezes."""

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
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
from corral_daemon.handlers.mcp.config import search_path
from corral_daemon.policy import rules
from corral_daemon.policy.approval import SessionPolicy, Situation
from corral_daemon.policy.profile import Profile
from corral_daemon.policy.requirements import Requirements
from corral_daemon.session.remotes import Remotes, Via, named_variables, program_variables
from corral_daemon.session.shared import read_profile
from corral_daemon.tools.context import Context
from corral_daemon.tools.hooks import config as hooks


async def make_context(
    given: dict[str, Any], session_id: str, runtime: Runtime, remotes: Remotes, default_umask: int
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
    listed = settings.environments
    listed = [EnvironmentSettings("default")] if listed is None else listed
    for index, wanted in enumerate(listed):
        if any(wanted.id == other.id for other in listed[:index]):
            raise Refusal("invalid_params", f"two environments have the id {wanted.id!r}")
    policy = SessionPolicy(settings, requirements, ruleset, unread)
    client = os.environ if settings.env is None else settings.env

    async def open_executor(on: Runtime, cwd: str, source: Mapping[Any, str]) -> Executor:
        check_variable_names(source)
        variables = {**source, "CORRAL_SESSION_ID": session_id, "CORRAL_VERSION": VERSION}
        return await on.open_executor(cwd, variables, umask)

    async def freeze(name: str, executor: Executor, profile: Profile, via: Via = ()) -> Environment:
        where, limits = executor.path_context, await executor.limits(profile)
        return Environment(name, where.workspace, umask, where, profile, limits, executor, via)

    async def open_local(wanted: EnvironmentSettings) -> Environment:
        variables = client if wanted.env is None else wanted.env
        executor = await open_executor(runtime, _cwd(settings, wanted), variables)
        source = profile_source(settings, wanted.id)
        return await freeze(wanted.id, executor, await _profile(executor, source, settings, policy))

    async def open_remote(wanted: EnvironmentSettings, via: Via) -> Environment:
        layers = await config.in_thread(partial(read_profile, profile_source(settings, wanted.id)))
        variables = named_variables(layers, outside.path_context, requirements)
        remote = remotes.runtime(via)
        # Which folders commands can write is known once the local environments are.
        local = Context(settings, configured, user_hooks, policy, outside, opened)
        remote.program_variables = program_variables(client, search_path(local))
        await remote.check_settings(settings)
        cwd = _cwd(settings, wanted)
        executor = await open_executor(remote, cwd, {**variables, **(wanted.env or {})})
        profile = await _profile(executor, layers, settings, policy)
        return await freeze(wanted.id, executor, profile, via)

    # Hooks and MCP servers run on this host, which need not have a remote session's folder.
    is_elsewhere = any(wanted.via for wanted in listed) and os.path.isabs(settings.cwd)
    cwd = "/" if is_elsewhere and not os.path.isdir(settings.cwd) else settings.cwd
    executor = await open_executor(runtime, cwd, client)
    outside = await freeze("outside", executor, await executor.resolve("danger-full-access"))
    opened = {wanted.id: await open_local(wanted) for wanted in listed if not wanted.via}
    for wanted in listed:
        if wanted.via:
            try:
                opened[wanted.id] = await open_remote(wanted, tuple(map(str, wanted.via)))
            except Refusal as refusal:
                raise Refusal(refusal.code, f"environment {wanted.id}: {refusal.message}") from None
    environments = {wanted.id: opened[wanted.id] for wanted in listed}
    return Context(settings, configured, user_hooks, policy, outside, environments)


def _cwd(settings: Settings, wanted: EnvironmentSettings) -> str:
    return os.path.join(settings.cwd, wanted.cwd) if wanted.cwd else settings.cwd


async def _profile(
    executor: Executor, source: ProfileSource, settings: Settings, policy: SessionPolicy
) -> Profile:
    profile = await executor.resolve(source)
    if settings.trace:
        profile = replace(profile, trace=True)
    if policy.asks_about(Situation.NETWORK):
        profile = replace(profile, asks_about_hosts=True)
    if settings.restricted:
        profile = await executor.without_writes(profile)
    return await executor.cap(profile, policy.requirements)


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

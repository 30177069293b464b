"""From the settings that a client gives to what a step freezes."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import msgspec

from corral.version import VERSION
from corral_daemon.base import config
from corral_daemon.base.errors import Refusal
from corral_daemon.base.ostext import convert
from corral_daemon.base.settings import EnvironmentSettings, Settings
from corral_daemon.local.process.environment import Environment, check_names, open_environment
from corral_daemon.policy.built_in import without_writes
from corral_daemon.policy.requirements import Requirements
from corral_daemon.policy.terms import Terms
from corral_daemon.rpc.shared import Shared
from corral_daemon.tools.context import Context
from corral_daemon.tools.hooks import config as hooks


async def make_context(given: dict[str, Any], session_id: str, shared: Shared) -> Context:
    try:
        settings = convert(given, Settings)
    except msgspec.ValidationError as error:
        raise Refusal("invalid_params", f"session settings: {error}") from None
    requirements = Requirements.load()
    settings = requirements.cap_settings(settings)
    umask = shared.umask if settings.umask is None else settings.umask

    async def open_one(wanted: EnvironmentSettings) -> Environment:
        source: Mapping[Any, str] = next(
            env for env in (wanted.env, settings.env, os.environ) if env is not None
        )
        check_names(source)
        variables = {**source, "CORRAL_SESSION_ID": session_id, "CORRAL_VERSION": VERSION}
        cwd = os.path.join(settings.cwd, wanted.cwd) if wanted.cwd else settings.cwd
        profile = settings.profile if wanted.profile is None else wanted.profile
        return await open_environment(wanted.id, cwd, profile, variables, umask, shared.own_paths)

    outside = await open_one(EnvironmentSettings("outside", profile="danger-full-access"))
    listed = settings.environments
    environments: dict[str, Environment] = {}
    for wanted in [EnvironmentSettings("default")] if listed is None else listed:
        if wanted.id in environments:
            raise Refusal("invalid_params", f"two environments have the id {wanted.id!r}")
        environment = await open_one(wanted)
        profile, place = environment.profile, environment.place
        profile = replace(profile, trace=True) if settings.trace else profile
        if settings.restricted:
            profile = without_writes(profile, place)
        environments[wanted.id] = replace(
            environment, profile=requirements.cap_profile(profile, place)
        )
    return Context(
        settings, config.load(), hooks.load(), Terms(settings, requirements), outside, environments
    )

"""What a child session takes from its parent, and whether one context is within another.

The comparisons fail closed: a field that they do not name must be equal.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import msgspec
from msgspec import structs

from corral_daemon.base.errors import Refusal
from corral_daemon.base.settings import Provider, Settings, Table
from corral_daemon.base.text import convert
from corral_daemon.executor.interface import Environment, Runtime
from corral_daemon.policy.home import private_folders
from corral_daemon.policy.hosts import HostRule
from corral_daemon.policy.patterns import Pattern
from corral_daemon.policy.profile import Profile, Rule
from corral_daemon.session.remotes import Via
from corral_daemon.tools.context import Context

_SESSION_ID = "CORRAL_SESSION_ID"
# Settings that are judged by the environments that came of them, or that give no right.
_RESOLVED = ("cwd", "env", "umask", "profile", "environments", "restricted", "linger")
_OF_TOOLS = (
    "features",
    "provider",
    "web_search",
    "dynamic_tools",
    "allowed_tools",
    "strict_collisions",
    "agent_tools",
    "code_mode",
    "script_limits",
)
# A profile's lists that widen it, those that narrow it, and what is compared apart or not at all.
_OPEN = ("write", "read", "devices", "unix_sockets", "hosts", "publish", "passed_variables")
_CLOSED = ("patterns", "read_only", "deny", "denied_hosts", "dropped_variables")
_LABELS = (
    "name",
    "base",
    "git_commit",
    "limits",
    "checkpoints",
    "proxy_credentials",
    "set_problems",
    "asks_about_hosts",
)
_SEARCH_REACH = ("disabled", "cached", "live")


class _Own(Table, frozen=True):
    """The settings that a child may change."""

    provider: Provider | None = None


def inherited(
    context: Context,
    session_id: str,
    runtime: Callable[[Via], Runtime],
    provider: Provider | None = None,
) -> Context:
    """Nothing is resolved again: by now, a link in the workspace may lead somewhere else."""

    def own(environment: Environment) -> Environment:
        variables = {**environment.path_context.variables, _SESSION_ID: session_id}
        executor = runtime(environment.via).adopt_executor(environment.executor, variables)
        return replace(environment, executor=executor, path_context=executor.path_context)

    settings = context.settings
    if provider:
        search = provider.web_search and settings.provider.web_search
        settings = structs.replace(settings, provider=structs.replace(provider, web_search=search))
    environments = {id: own(environment) for id, environment in context.environments.items()}
    return replace(
        context, settings=settings, outside=own(context.outside), environments=environments
    )


def updated(child: Context, changes: Mapping[str, Any], parent: Context) -> Context:
    refused = sorted(changes.keys() - _Own.__struct_fields__)
    if refused:
        message = f"a child session has its parent's settings, and cannot change {refused[0]}"
        raise Refusal("inherited", message)
    try:
        provider = convert(changes, _Own).provider or child.settings.provider
    except msgspec.ValidationError as error:
        raise Refusal("invalid_params", f"session settings: {error}") from None
    if provider.web_search > parent.settings.provider.web_search:
        raise Refusal("inherited", "a child session cannot have web search unless its parent does")
    return replace(child, settings=structs.replace(child.settings, provider=provider))


def is_within(inner: Context, outer: Context) -> bool:
    return inner is outer or (runs_within(inner, outer) and _tools_within(inner, outer))


def runs_within(inner: Context, outer: Context) -> bool:
    """Whether a command could do nothing under `inner` that it cannot under `outer`."""
    return all(
        getattr(inner.settings, name) == getattr(outer.settings, name)
        for name in Settings.__struct_fields__
        if name not in _RESOLVED + _OF_TOOLS
    ) and all(
        id in outer.environments and _environment_within(environment, outer.environments[id])
        for id, environment in inner.environments.items()
    )


def _environment_within(inner: Environment, outer: Environment) -> bool:
    variables = {
        **outer.path_context.variables,
        _SESSION_ID: inner.path_context.variables[_SESSION_ID],
    }
    return (
        (inner.via, inner.cwd, inner.umask) == (outer.via, outer.cwd, outer.umask)
        and inner.path_context.variables.items() <= variables.items()
        and inner.limits.are_within(outer.limits)
        and _profile_within(inner.profile, outer.profile)
    )


def _profile_within(inner: Profile, outer: Profile) -> bool:
    if not outer.confined:
        return True
    rest = replace(inner, **{name: getattr(outer, name) for name in (*_OPEN, *_CLOSED, *_LABELS)})
    return (
        replace(rest, cache=rest.cache or outer.cache) == outer
        and inner.git_commit <= outer.git_commit
        and set(private_folders(outer)) <= set(private_folders(inner))
        and _credentials_within(inner, outer)
        and all(_named(inner, name) <= _named(outer, name) for name in _OPEN)
        and all(_named(outer, name) <= _named(inner, name) for name in _CLOSED)
    )


def _credentials_within(inner: Profile, outer: Profile) -> bool:
    """An entry both hides a variable and sends it. So none may be added, and none left out."""
    hidden = {credential.env for credential in inner.proxy_credentials}
    return all(credential.env in hidden for credential in outer.proxy_credentials) and all(
        credential in outer.proxy_credentials or not credential.hosts
        for credential in inner.proxy_credentials
    )


def _named(profile: Profile, field: str) -> set[Any]:
    """Paths must be the same, not nested: naming one is what lifts a protection from it."""
    with_origin = (Rule, HostRule, Pattern)
    return {e[:-1] if isinstance(e, with_origin) else e for e in getattr(profile, field)}


def _tools_within(inner: Context, outer: Context) -> bool:
    ours, theirs = inner.settings, outer.settings
    features = zip(structs.astuple(ours.features), structs.astuple(theirs.features), strict=True)
    allowed = theirs.allowed_tools is None or (
        ours.allowed_tools is not None and set(ours.allowed_tools) <= set(theirs.allowed_tools)
    )
    return (
        (inner.config, inner.hooks) == (outer.config, outer.hooks)
        and allowed
        and all(our <= their for our, their in features)
        and ours.restricted >= theirs.restricted
        and (ours.code_mode == "off" or theirs.code_mode != "off")
        and ours.script_limits.cpu_seconds <= theirs.script_limits.cpu_seconds
        and ours.script_limits.memory_mib <= theirs.script_limits.memory_mib
        and ours.provider.web_search <= theirs.provider.web_search
        and _SEARCH_REACH.index(ours.web_search) <= _SEARCH_REACH.index(theirs.web_search)
        and _written(ours.dynamic_tools) <= _written(theirs.dynamic_tools)
    )


def _written(declarations: Iterable[Any]) -> set[str]:
    return set(map(repr, declarations))

"""A home of the workspace's own, in its cache. Commands get it as HOME.

Tools write all over the home, each in a place of its own, and a variable for each tool would never
be complete. So HOME is a writable folder that mirrors the real one with links. Through a link a
command reads what is open, and is denied all else by its real name. Where the real home has
nothing, or only a tool's cache, the mirror is free for the tool to write. links.py fills it.
"""

import functools
import hashlib
import os
import pwd
import re
from collections.abc import Mapping
from typing import NamedTuple

from corral_daemon.base.text import within, within_any
from corral_daemon.local.home import stores
from corral_daemon.local.home.lookup import Stamp, stamp_of
from corral_daemon.local.sandbox.copies import ACCOUNTS, MAX_BYTES
from corral_daemon.local.sandbox.paths import ResolvedPaths, with_parents
from corral_daemon.local.workspace.git.folders import read_text
from corral_daemon.policy import defaults, home
from corral_daemon.policy.profile import EVERYTHING, Profile

# Stands for the runtime folder, among the names in the home.
RUNTIME = ".run"
# The workspace has its own of each. Only what is open in the real one, or a credential, is linked.
_TOOL_FOLDERS = f"""
    {RUNTIME} .cache .local/state .local/bin .ccache
    .local/share/uv .local/share/pipx .local/pipx .local/share/virtualenv .conda .mamba
    .local/share/mamba .ipython .matplotlib .config/matplotlib .local/share/jupyter
    .npm .yarn .bun .bun/install .node-gyp .local/share/pnpm .config/configstore
    .cargo go .config/go .m2 .gradle .ivy2 .sbt .kotlin .android .java .nuget .dotnet .bundle .gem
""".split()
HOLDERS = with_parents(f"/{name}" for name in (*_TOOL_FOLDERS, *stores.STORES, ".local/share"))
# Where tools install programs. If one is on PATH, the workspace's own is added.
_PROGRAM_FOLDERS = (".local/bin", ".cargo/bin", "go/bin", ".bun/bin", ".local/share/pnpm")
_MOVED_BY = {
    **defaults.MOVED_BY,
    **home.MOVED_BY,
    "XDG_STATE_HOME": ".local/state",
    "XDG_RUNTIME_DIR": RUNTIME,
    "PRE_COMMIT_HOME": ".cache/pre-commit",
}
# A redirect, or one of the usual commands that make files, and then a name in the home.
_MAKES_IN_HOME = re.compile(
    r"""(?x)
    (?: >\ * | \b(?:touch|mkdir|cp|mv|ln|tee|install|rsync|clone|venv|tar|zip|curl|wget)
        \ (?:[^\n;&|]{0,512}?[\ =])? )
    (?: ~ | "?\$HOME"? | "?\$\{HOME\}"? ) /
    ( \w[\w.+-]{0,254}+ | \.(?:bashrc|bash_aliases|z?profile|zshrc|zshenv)
      | \.config/(?:autostart|systemd|environment\.d|fish) )
    (?![^\s/"';&|)])
    """
)
_GH_TOKENS = {"GH_TOKEN", "GITHUB_TOKEN", "GH_ENTERPRISE_TOKEN", "GITHUB_ENTERPRISE_TOKEN"}
_MAX_KEPT = 64


class Mirror(NamedTuple):
    host: str  # The real folder.
    usual: str  # Its usual name in the home, with a slash before it. Empty for the home itself.
    path: str


def mirrors_of(profile: Profile) -> dict[str, Mirror]:
    """By the variable that points at each."""
    if not (profile.cache and profile.home):
        return {}
    real = profile.home.folders[0]
    writable = [rule.path for rule in profile.write]
    top = f"{profile.cache}/home{_variant(profile, real)}"
    found = {} if within_any(real, writable) else {"HOME": Mirror(real, "", top)}
    for variable, value in profile.home.variables:
        usual = _usual_name(variable, value, real)
        if usual is None:
            continue
        host = os.path.realpath(value)
        is_in_tmp = within_any(host, defaults.PRIVATE_FOLDERS) and not os.path.lexists(host)
        if within_any(host, writable) or (is_in_tmp and not within_any(host, profile.home.private)):
            continue  # The user's choice works as it is.
        apart = f"{profile.cache}/{os.path.basename(usual).lstrip('.')}-{_digest([top, host])}"
        found[variable] = Mirror(host, usual, top + usual if host == real + usual else apart)
    return found


def _usual_name(variable: str, value: str, real: str) -> str | None:
    """None unless the variable names a folder that a tool writes in."""
    if variable == "HOME" or not os.path.isabs(value) or ":" in value or os.path.isfile(value):
        return None
    if variable in _MOVED_BY:
        name = f"/{_MOVED_BY[variable]}"
        return name if name in HOLDERS or is_a_tools(name) else None
    if within(value, real) and is_a_tools(value.removeprefix(real)):
        return os.path.normpath(value.removeprefix(real))
    if home.NAMES_CACHE.fullmatch(variable):
        return f"/.cache/{variable}"
    is_installation = os.path.exists(f"{value}/bin")
    return f"/{variable}" if variable.endswith("_HOME") and not is_installation else None


def is_a_tools(name: str) -> bool:
    return within_any(name[1:], _TOOL_FOLDERS)


def named_paths(profile: Profile) -> list[str]:
    rules = (*profile.read, *profile.write, *profile.unix_sockets)
    return [path for path, origin in rules if origin != EVERYTHING]


def _variant(profile: Profile, real: str) -> str:
    """A profile that names a tool's real folder needs a link where others have their own.

    So it gets a mirror apart, as does a client with another home.
    """
    written = [rule.path for rule in profile.write]
    named = []
    for path in sorted(set(named_paths(profile)) - {profile.workspace, real}):
        name = path.removeprefix(real)
        is_linked_anyway = name[1:] in home.SETTINGS or name[1:] in defaults.CREDENTIALS
        needs_link = path in written if name in HOLDERS else is_a_tools(name)
        if within(path, real) and needs_link and not is_linked_anyway:
            named.append(path)
    return f"-{_digest([real, *named])}" if named or real != os.path.expanduser("~") else ""


def _digest(paths: list[str]) -> str:
    return hashlib.sha256(os.fsencode("\0".join(paths))).hexdigest()[:6]


def redirect(variables: Mapping[str, str], profile: Profile, temporary: str) -> dict[str, str]:
    """The variables that lead tools to the mirrors or, with no cache, to `temporary`."""
    for_gh = {"GH_CONFIG_DIR": f"{temporary}/gh"} if _gh_needs_folder(variables, profile) else {}
    if not (profile.cache and profile.home):
        names = ["XDG_CACHE_HOME", "npm_config_cache"]
        if "XDG_RUNTIME_DIR" in variables and not profile.unix_sockets:
            names.append("XDG_RUNTIME_DIR")
        names += (n for n, v in variables.items() if home.NAMES_CACHE.fullmatch(n) and v[:1] == "/")
        return for_gh | {name: f"{temporary}/{name.lower()}" for name in names}
    mirrors = mirrors_of(profile)
    # A later run in the session may bring other values, for which no mirror has been made.
    unchanged = (name for name, value in profile.home.variables if variables.get(name) == value)
    moved = {name: mirrors[name].path for name in unchanged if name in mirrors}
    own = mirrors.get("HOME")
    if own:
        moved["HOME"] = own.path
        for name in variables.keys() - mirrors.keys():  # Those that a login shell has set.
            place = f"/{_MOVED_BY.get(name)}"
            if place in HOLDERS and variables[name] == own.host + place:
                moved[name] = own.path + place
        # Scripts may rely on these two being set.
        for name in ("XDG_CACHE_HOME", "CARGO_HOME"):
            if not variables.get(name):
                moved[name] = f"{own.path}/{_MOVED_BY[name]}"
        if "PATH" in variables:
            moved["PATH"] = _with_own_programs(variables["PATH"], profile.cache, mirrors)
    return moved | for_gh


def _gh_needs_folder(variables: Mapping[str, str], profile: Profile) -> bool:
    """gh stops at a folder of logins that it cannot read, even if a variable has its token."""
    given = (*variables, *(credential.env for credential in profile.proxy_credentials))
    if not profile.home or _GH_TOKENS.isdisjoint(given):
        return False
    config = variables.get("XDG_CONFIG_HOME") or f"{profile.home.folders[0]}/.config"
    folder = os.path.realpath(variables.get("GH_CONFIG_DIR") or f"{config}/gh")
    return not any(within(path, folder) for path in named_paths(profile))


def real_home_for(script: str, profile: Profile) -> str | None:
    """The real home, if the script makes a start-up file in it, or one such as `~/report`.

    That is meant for the user. In the mirror it would seem to succeed, where it should be denied.
    """
    names = _MAKES_IN_HOME.findall(script.partition("<<")[0])  # A heredoc's text is no path.
    own = mirrors_of(profile).get("HOME") if names else None
    if not own:
        return None
    personal = (name for name in names if not is_a_tools(f"/{name}"))
    return own.host if any(not os.path.exists(f"{own.path}/{n}") for n in personal) else None


def _with_own_programs(path: str, cache: str, mirrors: dict[str, Mirror]) -> str:
    own = {
        mirror.host + name.removeprefix(mirror.usual): mirror.path + name.removeprefix(mirror.usual)
        for mirror in mirrors.values()
        for name in (f"/{name}" for name in _PROGRAM_FOLDERS)
        if name.startswith(mirror.usual)
    }
    if "GOBIN" in mirrors:
        own[mirrors["GOBIN"].host] = mirrors["GOBIN"].path
    folders = path.split(":")
    # They come last, so that no command can put a `git` of its own before the real one.
    folders += [own[folder] for folder in dict.fromkeys(folders) if folder in own]
    with_pnpm = stores.folder_of_pnpm(path)
    if with_pnpm:
        folders.insert(folders.index(with_pnpm), f"{cache}/{stores.WRAPPERS}")
    return ":".join(folders)


def add_account(profile: Profile, paths: ResolvedPaths) -> None:
    """Java and others ignore HOME, and look the home up in the list of accounts."""
    own = mirrors_of(profile).get("HOME")
    if not own or set(own.path) & set(":\n") or not within_any(ACCOUNTS, paths.read):
        return
    is_plain = os.path.isfile(ACCOUNTS) and not os.path.islink(ACCOUNTS)
    if is_plain and not within_any(ACCOUNTS, (*paths.deny, *paths.write)):
        accounts = _with_home(own.path, stamp_of(ACCOUNTS))
        if accounts:
            paths.copies[ACCOUNTS] = accounts
            paths.read_only[ACCOUNTS] = "it reads as a copy that names the workspace's own home"


@functools.lru_cache(maxsize=_MAX_KEPT)
def _with_home(folder: str, _stamp: Stamp) -> bytes | None:
    """The user's entry may come from a directory service, and be missing from the file."""
    try:
        user = pwd.getpwuid(os.geteuid())
    except KeyError:
        return None
    fields = (user.pw_name, "x", user.pw_uid, user.pw_gid, user.pw_gecos, folder, user.pw_shell)
    others = read_text(ACCOUNTS).splitlines()
    lines = [":".join(map(str, fields)), *(o for o in others if not o.startswith(f"{fields[0]}:"))]
    accounts = os.fsencode("\n".join([*lines, ""]))
    return accounts if len(accounts) < MAX_BYTES else None

"""The private home: which folders are closed, and the lists of what is open in them.

Names are relative to the home folder, unless a list says otherwise. local/home/search.py finds
them on the host, with whatever else `PATH` leads to.
"""

import os
import re
from collections.abc import Mapping, Sequence

from corral_daemon.base.text import within_any
from corral_daemon.policy.profile import EVERYTHING, Profile

# Variables that name a folder as personal as the home, wherever that lies.
PRIVATE_VARIABLES = (
    *("XDG_CONFIG_HOME", "XDG_DATA_HOME", "XDG_STATE_HOME", "XDG_CACHE_HOME"),
    "XDG_RUNTIME_DIR",
)

# Open whole: they hold programs and downloaded packages.
TOOLCHAINS = """
    .local/lib .local/lib64 .local/libexec .local/include .nix-profile .linuxbrew
    .asdf/bin .asdf/installs .asdf/lib .asdf/libexec .asdf/plugins .asdf/shims
    .local/share/mise/installs .local/share/mise/plugins .local/share/mise/shims .proto/tools

    .pyenv .rye/py .rye/self .rye/shims .virtualenvs .local/share/virtualenvs .pixi/envs
    .local/share/uv/python .local/share/uv/tools .local/pipx/venvs .local/pipx/shared
    .local/share/pipx/venvs .local/share/pipx/shared .local/share/pypoetry/venv
    .cache/pypoetry/virtualenvs .local/share/hatch/env .local/share/pdm/python
    miniconda miniconda3 anaconda3 miniforge3 mambaforge micromamba .conda/envs
    .local/share/mamba/envs

    .nvm .config/nvm .fnm .local/share/fnm .nodenv .volta/bin .volta/tools .npm-global
    .bun/bin .bun/install/global .deno/bin .local/share/pnpm/global .local/share/pnpm/.tools
    .config/yarn/global/node_modules .yarn/berry/cache .cache/node/corepack .cache/node-gyp
    .cache/ms-playwright .cache/Cypress .cache/puppeteer

    .rustup .cargo/bin .cargo/env .cargo/registry .cargo/git
    go/bin go/pkg/mod .goenv .gvm
    .sdkman/bin .sdkman/candidates .sdkman/contrib .sdkman/etc .sdkman/libexec .sdkman/src
    .sdkman/var .jdks .jenv .m2/repository .m2/wrapper .gradle/jdks .gradle/wrapper Android/Sdk
    .rbenv .rvm .rubies .gem/ruby .local/share/gem/ruby .ghcup .opam .elan .juliaup .dotnet/sdk
    .dotnet/shared .dotnet/host .dotnet/packs .dotnet/tools .nuget/packages

    .cache/huggingface/hub .cache/torch/hub .cache/whisper
    .terminfo .fonts .local/share/fonts .local/share/man .local/share/terminfo
""".split()  # noqa: SIM905

# Searched as if they were on PATH, where a login shell would put them.
PROGRAM_FOLDERS = ("bin", ".local/bin")

# Read as copies, with their secrets taken out. The last part may be a pattern.
SETTINGS = """
    .gitconfig .config/git/config .config/git/ignore .config/git/attributes .hgrc
    .tool-versions .default-* .config/mise/config.toml .python-version .nvmrc .node-version
    .editorconfig .inputrc .curlrc .wgetrc .ripgreprc .ignore .clang-format .bazelrc
    .config/ccache/ccache.conf .config/fontconfig/fonts.conf

    .pip/pip.conf .config/pip/pip.conf .config/uv/uv.toml .config/uv/.python-version
    .config/pypoetry/config.toml .config/pdm/config.toml .config/hatch/config.toml .pydistutils.cfg
    .config/ruff/*.toml .config/black .config/flake8 .config/mypy/config .mypy.ini .pylintrc
    .condarc .mambarc .config/conda/.condarc .conda/.condarc

    .npmrc .yarnrc .yarnrc.yml .config/pnpm/rc .config/pnpm/config.yaml .bunfig.toml
    .cargo/config .cargo/config.toml .rustfmt.toml .config/rustfmt/rustfmt.toml .config/go/env
    .m2/settings.xml .m2/toolchains.xml .mavenrc
    .gradle/gradle.properties .gradle/init.gradle* .gradle/init.d/* .sbt/repositories
    .gemrc .bundle/config .nuget/NuGet/NuGet.Config .config/composer/config.json .Rprofile
""".split()  # noqa: SIM905

# Variables that move some of those, beside `defaults.MOVED_BY`.
MOVED_BY = {
    "ASDF_DATA_DIR": ".asdf",
    "MISE_DATA_DIR": ".local/share/mise",
    "PYENV_ROOT": ".pyenv",
    "WORKON_HOME": ".virtualenvs",
    "UV_PYTHON_INSTALL_DIR": ".local/share/uv/python",
    "UV_TOOL_DIR": ".local/share/uv/tools",
    "PIPX_HOME": ".local/pipx",
    "MAMBA_ROOT_PREFIX": "micromamba",
    "NVM_DIR": ".nvm",
    "FNM_DIR": ".fnm",
    "VOLTA_HOME": ".volta",
    "PNPM_HOME": ".local/share/pnpm",
    "PLAYWRIGHT_BROWSERS_PATH": ".cache/ms-playwright",
    "RUSTUP_HOME": ".rustup",
    "GOPATH": "go",
    "GOMODCACHE": "go/pkg/mod",
    "SDKMAN_DIR": ".sdkman",
    "GRADLE_USER_HOME": ".gradle",
    "ANDROID_HOME": "Android/Sdk",
    "RBENV_ROOT": ".rbenv",
    "GEM_HOME": ".gem/ruby",
    "HF_HUB_CACHE": ".cache/huggingface/hub",
    "TORCH_HOME": ".cache/torch",
    "GIT_CONFIG_GLOBAL": ".gitconfig",
    "PIP_CONFIG_FILE": ".config/pip/pip.conf",
    "UV_CONFIG_FILE": ".config/uv/uv.toml",
    "CONDARC": ".condarc",
    "npm_config_userconfig": ".npmrc",
    "GOENV": ".config/go/env",
    "INPUTRC": ".inputrc",
    "RIPGREP_CONFIG_PATH": ".ripgreprc",
}

# Any other variable counts by the form of its name.
NAMES_INSTALLATION = re.compile(r".*(HOME|ROOT|PREFIX|_DIR|_ENV|_SDK)")
NAMES_PROGRAM = re.compile(r"CORRAL_PROGRAM|SHELL|CC|CXX|.*_(EXE|EXECUTABLE|BIN|WRAPPER|PYTHON)")
NAMES_MODULES = re.compile(
    r"(PYTHON|CLASS|C|MAN)PATH|(NODE|GEM|PKG_CONFIG|.*LIBRARY|.*_INCLUDE|CMAKE_PREFIX)_PATH"
    r"|PERL5LIB|RUBYLIB|R_LIBS(_USER)?|PIP_FIND_LINKS|SSL_CERT_DIR"
)
SCRIPTS_VARIABLE = "CORRAL_SCRIPTS"
_SCRIPT = re.compile(r".*\.(py|[cm]?[jt]s|sh|rb|pl|php|jar)")
NAMES_CACHE = re.compile(r"(?i).*cache.*|GOBIN|DENO_DIR|CONDA_PKGS_DIRS|UV_TOOL_BIN_DIR")
NAMES_CERTIFICATES = re.compile(r"(?i).*(_CA_?(BUNDLE|CERTS|FILE|INFO)|CERT_FILE)|PIP_CERT")

# The entries of an installation that are open, beside the programs at its top.
INSTALLATION_PARTS = re.compile(
    r"s?bin|condabin|shims|lib(32|64|exec|s)?|include|share|man|pkgs?|packages|modules|plugins"
    r"|node_modules|versions|envs|conda-meta|jre|jmods|boot|runtimes?|stdlib|std|sysroot|targets"
    r"|toolchains?|platform|resources|\w+-\w+-(linux|gnu|eabi|elf|musl)[\w-]*"
    r"|VERSION.*|version|release|pyvenv\.cfg|package\.json|go\.env|.*\.(so[.\d]*|jar)"
)
# And these, unless it is a git checkout, where they would be a project's own.
UNPACKED_PARTS = re.compile(
    r"src|api|misc|etc|conf|ssl|data|dist|tools|support|init\.d|.*\.[cm]?js"
)
# Settings that lie in an installation, relative to it, and where those lie in TOOLCHAINS.
SETTINGS_IN_INSTALLATION = """
    .env .npmrc .condarc pip.conf etc/npmrc etc/pip.conf conf/settings.xml conda-meta/state
    bin/postactivate etc/conda/activate.d/*
""".split()  # noqa: SIM905
INSTALLATIONS_IN_TOOLCHAIN = (".", "*", "envs/*", "versions/*", "versions/node/*", "maven/*")

# What tools look for in each folder above the workspace. Many stop at one that they cannot read.
IN_PARENT_FOLDERS = re.compile(
    r"""(?x)
    \.(editorconfig|gitignore|gitattributes|ignore|rgignore|tool-versions|nvmrc|\w+-version)
    | \.(prettier|eslint|stylelint|babel|swc|browserslist|postcss|mocha|npm|yarn|pylint|shellcheck
        |bazel)(rc(\.\w+)?|ignore)
    | \.?(ruff|uv|rustfmt|clippy|mise|taplo|ty|pytest|poetry)\.toml | \.clang-(format|tidy)
    | (prettier|eslint|babel|postcss)\.config\.\w+ | [jt]sconfig(\.\w+)?\.json | biome\.jsonc?
    | package\.json | pnpm-workspace\.yaml | deno\.jsonc? | \.golangci\.\w+ | \.rubocop\.yml
    | pyproject\.toml | setup\.cfg | \.?(pytest|tox|mypy)\.ini | \.flake8 | \.isort\.cfg
    | conftest\.py | pyrightconfig\.json | Cargo\.(toml|lock) | rust-toolchain(\.toml)?
    | go\.(mod|sum|work|work\.sum) | pom\.xml | settings\.gradle(\.kts)? | global\.json
    | Directory\.\w+\.(props|targets) | node_modules | \.mvn
    """
)


def is_about_paths(variable: str) -> bool:
    forms = (NAMES_INSTALLATION, NAMES_PROGRAM, NAMES_MODULES, NAMES_CERTIFICATES, NAMES_CACHE)
    return variable in ("PATH", SCRIPTS_VARIABLE, *MOVED_BY) or any(
        f.fullmatch(variable) for f in forms
    )


def leading_to(
    variables: Mapping[str, str], argv: Sequence[str], cwd: str, own: Mapping[str, str]
) -> dict[str, str]:
    """`variables`, made to lead to a program that the user has set up, and to its scripts.

    `own` are the variables that the program is given.
    """
    more = {name: own[name] for name in own if is_about_paths(name) and name != "HOME"}
    more[SCRIPTS_VARIABLE] = ":".join(os.path.join(cwd, a) for a in argv if _SCRIPT.fullmatch(a))
    more["CORRAL_PROGRAM"] = os.path.join(cwd, argv[0])
    joined = {name: f"{variables[name]}:{more[name]}" for name in more if name in variables}
    return {**more, **variables, **{n: v for n, v in joined.items() if n not in PRIVATE_VARIABLES}}


def private_folders(profile: Profile) -> list[str]:
    """The closed ones. Naming one, or a folder above it, opens it. A read list needs none."""
    if not profile.home or all(rule.origin != EVERYTHING for rule in profile.read):
        return []
    named = [path for path, origin in (*profile.read, *profile.write) if origin != EVERYTHING]
    named += (path for path, _ in profile.unix_sockets)
    return [
        folder
        for folder in profile.home.private
        if folder != profile.workspace and not within_any(folder, named)
    ]

"""Which variables change what a command runs."""

import re

_NAME = re.compile(r"[A-Za-z_]\w*", re.A)
_STEERING = re.compile(
    r"""
    # The shell's own. Assigning to the numeric ones evaluates arithmetic.
      BASH.* | ENV | IFS | PS\d | SHELLOPTS | GLOBIGNORE | EXECIGNORE | POSIXLY_CORRECT | ZDOTDIR
    | (READ)?NULLCMD | S?RANDOM | SECONDS | OPTIND | HISTCMD | LINENO | MAILCHECK | TEXTDOMAIN.*
    # Where programs, libraries and settings are found.
    | .*PATH | .*HOME | .*CONFIG.* | XDG_.* | LD_.* | GLIBC_.* | GOROOT | GOENV | VIRTUAL_ENV
    | .*_RC | (WGET|INPUT|CONDA)RC | .*_CONF
    # Programs that other programs start.
    | .*(SHELL|EDITOR|PAGER|ASKPASS|BROWSER|COMMAND|CMD|WRAPPER|RUNNER|LINKER|LAUNCHER|PRELOAD)
    | VISUAL | LESS.* | CC | CXX | CPP | LD | AR | AS | FC | RUSTC | RUSTDOC | RUSTUP_.* | .*_RSH
    | GIT_(?!AUTHOR_|COMMITTER_|TERMINAL_PROMPT$).* | MAKE.* | GOTOOLCHAIN
    # Options and code for interpreters and compilers.
    | .*(OPTS?|OPTIONS|FLAGS|PLUGINS|STARTUP) | PERL.* | RUBY.* | LUA_.* | BUNDLE_GEMFILE
    | PYTHON(?!UNBUFFERED$|DONTWRITEBYTECODE$|HASHSEED$|UTF8$|IOENCODING$).*
    """,
    re.X | re.I,  # zsh ties `path` to PATH, and npm reads its settings in either case.
)


def is_harmless(name: str) -> bool:
    return len(name) < 256 and bool(_NAME.fullmatch(name)) and not _STEERING.fullmatch(name)

"""The paths that every confined profile protects."""

from corral_daemon.base.text import within

# Protected at any depth of a writable root: git, agents and editors run what these hold.
PROTECTED_NAMES = (
    *(".git", ".codex", ".claude", ".agents", ".mcp.json", ".cursor", ".gemini", ".opencode"),
    *("opencode.json", "opencode.jsonc", ".windsurf", ".kiro", ".roo", ".qwen", ".aider.conf.yml"),
    *(".amazonq", ".amp", ".augment", ".clinerules", ".continue", ".crush.json", "crush.json"),
    *(".factory", ".junie", ".kilocode", ".trae"),
    *(".vscode", ".idea", ".zed", ".helix"),
)

PRIVATE_HOME = "the home is private, but for the workspace, toolchains and tools' settings"

# Closed also where a profile opens the home, or a folder of it. Relative to the home folder.
CREDENTIALS = (
    # Keys and password stores
    ".ssh",
    ".gnupg",
    ".password-store",
    ".pki",
    ".local/share/keyrings",
    ".local/share/kwalletd",
    ".config/op",
    ".config/sops",
    ".vault-token",
    ".Xauthority",
    # Clouds and clusters
    ".aws",
    ".azure",
    ".boto",
    ".s3cfg",
    ".oci",
    ".kube",
    ".config/gcloud",
    ".config/doctl",
    ".config/rclone",
    ".terraform.d/credentials.tfrc.json",
    # Servers and forges
    ".netrc",
    ".pgpass",
    ".my.cnf",
    ".git-credentials",
    ".config/git/credentials",
    ".config/gh",
    ".config/glab-cli",
    ".config/hub",
    # Registries
    ".npmrc",
    ".pypirc",
    ".gem/credentials",
    ".cargo/credentials",
    ".cargo/credentials.toml",
    ".config/pypoetry/auth.toml",
    ".config/containers/auth.json",
    ".docker/config.json",
    ".cache/huggingface/token",
    ".cache/huggingface/stored_tokens",
    # Other agents
    ".codex/auth.json",
    ".claude/.credentials.json",
    ".config/github-copilot",
    # Browsers and mail
    ".mozilla",
    ".thunderbird",
    ".config/mozilla",
    ".config/google-chrome",
    ".config/chromium",
    ".config/BraveSoftware",
    ".config/microsoft-edge",
    ".config/vivaldi",
    "snap/firefox",
    "snap/chromium",
    ".var/app/org.mozilla.firefox",
    ".var/app/com.google.Chrome",
)

# Variables that move some of those, each with the place that it stands for.
MOVED_BY = {
    "XDG_CONFIG_HOME": ".config",
    "XDG_DATA_HOME": ".local/share",
    "XDG_CACHE_HOME": ".cache",
    "GNUPGHOME": ".gnupg",
    "PASSWORD_STORE_DIR": ".password-store",
    "XAUTHORITY": ".Xauthority",
    "AWS_SHARED_CREDENTIALS_FILE": ".aws",
    "AZURE_CONFIG_DIR": ".azure",
    "CLOUDSDK_CONFIG": ".config/gcloud",
    "GOOGLE_APPLICATION_CREDENTIALS": ".config/gcloud",
    "KUBECONFIG": ".kube",
    "NETRC": ".netrc",
    "PGPASSFILE": ".pgpass",
    "GH_CONFIG_DIR": ".config/gh",
    "NPM_CONFIG_USERCONFIG": ".npmrc",
    "CARGO_HOME": ".cargo",
    "DOCKER_CONFIG": ".docker",
    "HF_HOME": ".cache/huggingface",
    "CODEX_HOME": ".codex",
    "CLAUDE_CONFIG_DIR": ".claude",
}

# Root can read these by ownership alone, with no capability.
ROOT_CREDENTIALS = (
    "/etc/shadow",
    "/etc/shadow-",
    "/etc/gshadow",
    "/etc/gshadow-",
    "/etc/ssl/private",
    "/etc/ssh/ssh_host_rsa_key",
    "/etc/ssh/ssh_host_ecdsa_key",
    "/etc/ssh/ssh_host_ed25519_key",
)

DEVICES = ("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom", "/dev/tty")
DEV_LINKS = {
    "/dev/fd": "/proc/self/fd",
    "/dev/stdin": "/proc/self/fd/0",
    "/dev/stdout": "/proc/self/fd/1",
    "/dev/stderr": "/proc/self/fd/2",
    "/dev/ptmx": "pts/ptmx",
}
DEV_ENTRIES = (*DEVICES, *DEV_LINKS, "/dev/pts")

# Each session has its own.
PRIVATE_FOLDERS = ("/tmp", "/dev/shm")


def is_replaced(path: str) -> bool:
    """Whether commands see a /proc or /dev of their own there."""
    return within(path, "/proc") or (within(path, "/dev") and not within(path, "/dev/shm"))

"""The paths that every confined profile protects."""

# Read-only at the top of each writable root: programs outside the sandbox run what these hold.
PROTECTED_NAMES = (".git", ".codex", ".claude", ".agents", ".mcp.json")

# Neither read nor written. Relative to the home folder.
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

# Each session has its own.
PRIVATE_FOLDERS = ("/tmp", "/dev/shm")

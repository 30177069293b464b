PYTHON ?= python3
VENV ?= .venv
FUZZ_SECONDS ?= 60
BIN := $(VENV)/bin
C_FILES := $(shell find native/src -type f) native/build_extension.py setup.py
EVERYTHING_VERSION := 2026.8.31
EVERYTHING := build/server-everything-$(EVERYTHING_VERSION)
FRAMEWORKS := build/frameworks
CURRENT_GIT := build/current-git
AGENTS := build/agents

.PHONY: setup demo test soak test-servers test-frameworks test-git test-toolchains test-agents test-old-kernel test-sanitized fuzz lint bench clean

setup: $(VENV)/.built

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	# The `corral` script that an older pip writes imports `re`, which slows every `corral run`.
	$(BIN)/python -m pip install --quiet 'pip>=25.2'
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

$(VENV)/.built: $(VENV)/.installed $(C_FILES)
	CFLAGS="$(CFLAGS)" $(BIN)/python setup.py --quiet build_ext --inplace --force
	touch $@

demo: setup
	$(BIN)/python examples/demo.py

# The tests of the MCP client run the protocol's reference server, and skip without it.
$(EVERYTHING)/.installed:
	if command -v npm >/dev/null; then \
	    npm install --prefix $(EVERYTHING) --ignore-scripts --no-audit --no-fund --loglevel=error \
	        @modelcontextprotocol/server-everything@$(EVERYTHING_VERSION) && touch $@; \
	fi

# The tests of git run a current release beside the system's, and skip without it.
$(CURRENT_GIT)/.installed:
	if command -v micromamba >/dev/null; then \
	    micromamba create --yes --quiet --prefix $(abspath $(CURRENT_GIT)) --channel conda-forge \
	        'git>=2.50' && touch $@; \
	fi

test-servers: $(EVERYTHING)/.installed $(CURRENT_GIT)/.installed

test: setup test-servers
	$(BIN)/python -m pytest -n 2 $(ARGS)

# The tests of git again, with the other kind of user and the other release of git on each tier.
test-git: setup test-servers
	TEST_GIT_HOSTS="user brokered-root" $(BIN)/python -m pytest -n 2 tests/git $(ARGS)

build/toolchains/.installed: tests/toolchains/install | $(VENV)/.installed
	tests/toolchains/install $(BIN)/python $(abspath $(@D))
	touch $@

# Large real tools against local mirrors. It rewrites the table in docs/reference/toolchains.md.
test-toolchains: setup build/toolchains/.installed
	$(BIN)/python -m pytest tests/toolchains $(ARGS)

# They are large, and so have an environment of their own. pip takes many minutes to resolve them.
$(FRAMEWORKS)/.installed: pyproject.toml
	$(PYTHON) -m venv $(FRAMEWORKS)
	$(FRAMEWORKS)/bin/python -m pip install --quiet uv
	$(FRAMEWORKS)/bin/uv pip install --quiet --python $(FRAMEWORKS)/bin/python \
	    --editable '.[inspect-ai,deepagents,mini-swe-agent,ray]' pytest pytest-timeout pytest-trio
	touch $@

test-frameworks: setup $(FRAMEWORKS)/.installed
	$(FRAMEWORKS)/bin/python -m pytest tests/frameworks $(ARGS)

$(AGENTS)/.installed:
	npm install --prefix $(AGENTS) --no-audit --no-fund --loglevel=error \
	    @openai/codex @anthropic-ai/claude-code opencode-ai @google/gemini-cli
	touch $@

# Real agents against a mock model, in a network namespace that has only loopback.
test-agents: setup $(AGENTS)/.installed
	PATH="$(abspath $(AGENTS))/node_modules/.bin:$$PATH" \
	    unshare --map-root-user --net $(BIN)/python -m pytest tests/real_agents $(ARGS)

CALLS ?= 100000
SESSIONS ?= 100
SEED ?= 1

# On each tier. `make test` runs a short one.
soak: setup
	SOAK_CALLS=$(CALLS) SOAK_SESSIONS=$(SESSIONS) SOAK_SEED=$(SEED) \
	    $(BIN)/python -m pytest tests/soak --capture=no --timeout=0 $(ARGS)

# Boots Linux 6.1 under qemu, which takes minutes, so CI leaves it out.
test-old-kernel: setup
	tests/old_kernel/boot.sh $(BIN)/python $(ARGS)

test-sanitized: setup test-servers
	tests/sanitized/run $(BIN)/python -n 2 $(ARGS)

$(VENV)/.fuzz: $(VENV)/.installed
	$(BIN)/python -m pip install --quiet --editable '.[fuzz]'
	touch $@

fuzz: setup $(VENV)/.fuzz
	PYTHONPATH=tests $(BIN)/python -m fuzz.run --seconds $(FUZZ_SECONDS) $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: setup
	$(BIN)/python benchmarks/run.py $(ARGS)

clean:
	rm -rf $(VENV) build dist *.egg-info native/corral_native/*.so native/corral_native/corral-cell

# Needs only Python 3.11+, git and make. Everything else goes into .venv.
#
#   make demo [PYTHON=PATH]   a bad update, found in a small fleet; PATH is a Python that has torch
#   make test [ARGS=...]      the tests, as in ARGS="tests/unit -k client"
#   make slow                 the tests that take too long for CI
#   make lint                 ruff, mypy, import-linter, buf and the generated-code check
#   make bench [ARGS=NAME]    speed and memory against their targets
#   make chaos [ARGS=...]     a month of 200 hosts, then 2,000 seeded faults; ARGS="--seed 7"
#   make torches              the main job on three of conda-forge's torches; needs micromamba
#   make system-test          under real systemd, Docker, Podman, Slurm and Kubernetes; needs root
#   make llm                  `llm` on three llama.cpp builds, Vulkan and Ollama; needs micromamba
#   make servers              server polls against llama-server and Ollama; needs micromamba
#   make models               `verify` on three models from Hugging Face's hub
#   make grafana              the dashboards' tables through Grafana's own library; needs npm
#   make generate             the code from the .proto files, the docs' tables, the llm references
#   make screenshot           the README's picture of the fleet page
#   make lock [ARGS=...]      requirements-dev.txt, from pyproject.toml; ARGS=--upgrade
#   make release-samples      what this version stores, for later ones to open; ARGS=--overwrite
#   make clean

BIN := .venv/bin
LOCK := requirements-dev.txt
UV ?= .tools/uv/bin/uv
# Many shells export a PYTHON for other purposes.
NAMED_PYTHON := $(if $(filter command line,$(origin PYTHON)),$(PYTHON))

.PHONY: bytecode screenshot help demo test slow bench chaos torches system-test lint generate release-samples lock clean torch

help:
	@sed -n '/^#/!q; s/^# \{0,1\}//p' Makefile

demo: .venv/.base
	@exec $(BIN)/apufleet demo --torch-env .venv $(if $(NAMED_PYTHON),--python "$(NAMED_PYTHON)")

# More workers than a small machine has cores, since many tests wait for other processes.
test: torch bytecode
	$(BIN)/pytest -n 4 --dist loadgroup $(ARGS)

slow: torch bytecode
	$(BIN)/pytest -n 2 --dist loadgroup -m slow $(ARGS)

# mypy reads torch's annotations.
lint: torch
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint
	for image in tests/released/*/api.binpb; do $(BIN)/buf breaking --against $$image || exit; done
	$(BIN)/python scripts/generate_proto.py --check
	$(BIN)/python -m scripts.generate_docs --check
	$(BIN)/python -m scripts.dashboards --check
	$(BIN)/python -m scripts.llm_references --check

generate: .venv/.dev
	$(BIN)/python scripts/generate_proto.py
	$(BIN)/python -m scripts.generate_docs
	$(BIN)/python -m scripts.dashboards
	$(BIN)/python -m scripts.llm_references

release-samples: .venv/.dev
	$(BIN)/python -m tests.released.write $(ARGS)

bench: torch bytecode
	@scripts/fetch_peers.sh
	@scripts/install_real_programs.sh llama.cpp
	@scripts/install_real_programs.sh models
	$(BIN)/python -m tests.benchmarks $(ARGS)

chaos: bytecode
	$(BIN)/pytest tests/chaos/test_month.py
	$(BIN)/python -m tests.chaos $(ARGS)

torches: bytecode
	scripts/install_conda_torch.sh 2.4.1 2.9.1 2.14.1
	TESTS_REQUIRE_PROGRAMS=1 $(BIN)/pytest -n 2 tests/torches $(ARGS)

# The first test also builds what they all share.
system-test: .venv/.dev
	$(BIN)/pytest --timeout 3600 tests/system $(ARGS)

.PHONY: llm servers models grafana
llm servers models grafana: bytecode
	scripts/install_real_programs.sh $@
	TESTS_REQUIRE_PROGRAMS=1 $(BIN)/pytest tests/$@ $(ARGS)

lock: $(filter .tools/%,$(UV))
	$(UV) pip compile pyproject.toml --extra collector --extra postgres --group dev \
		--universal --python-version 3.11 --custom-compile-command "make lock" \
		--quiet --output-file $(LOCK) $(ARGS)

screenshot: .venv/.dev
	$(BIN)/python -m scripts.screenshot

clean:
	rm -rf .venv .tools dist .hypothesis .import_linter_cache .mypy_cache .pytest_cache .ruff_cache
	find agent collector proto scripts tests -name __pycache__ -prune -exec rm -rf {} +

# Not in the lock, since the right build depends on the machine. One that is there is kept.
torch: .venv/.dev
	@$(BIN)/python -m apufleet_cli.demo.torches

# As an installed package has. Under PYTHONDONTWRITEBYTECODE, each daemon would compile itself.
bytecode: .venv/.dev
	@$(BIN)/python -m compileall -q proto agent collector tests/support tests/chaos

$(BIN)/pip:
	@sh scripts/create_venv.sh .venv "$(NAMED_PYTHON)"

.venv/.base: pyproject.toml $(LOCK) | $(BIN)/pip
	@echo "Installing apufleet into .venv"
	@$(BIN)/python -m pip install --quiet --constraint $(LOCK) hatchling editables
	@$(BIN)/python -m pip install --quiet --constraint $(LOCK) --no-build-isolation -e ".[collector]"
	@touch $@

.venv/.dev: .venv/.base
	@echo "Installing the development tools into .venv"
	@$(BIN)/python -m pip install --quiet --requirement $(LOCK)
	@touch $@

.tools/uv/bin/uv:
	@sh scripts/create_venv.sh .tools/uv
	.tools/uv/bin/python -m pip install --quiet uv

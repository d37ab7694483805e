PYTHON ?= python3
CONDA ?= micromamba
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python

.PHONY: demo install tools test lint
demo: .venv/.core
	@$(BIN)/ndspark demo

install: .venv/.all

test: install tools
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The programs that tests run: an S3 server, docker-compose and a browser.
tools: .tools/bin/weed
	@command -v chromium >/dev/null || { \
		echo "Installing Chromium. Without root or apt-get, put a chromium on the PATH."; \
		apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq chromium >/dev/null; }

.tools/bin/weed:
	@command -v $(CONDA) >/dev/null || { echo "The tests need micromamba, or CONDA=conda."; exit 1; }
	$(CONDA) create --yes --quiet --prefix $(CURDIR)/.tools --override-channels -c conda-forge seaweedfs docker-compose

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

.venv/.core: pyproject.toml | $(BIN)/uv
	$(INSTALL) -e .
	@touch $@

.venv/.all: pyproject.toml | $(BIN)/uv
	$(INSTALL) -e '.[torch,tf,delta,media,dev]'
	@touch $@ .venv/.core

# Builds the development environment in .venv, with the versions in constraints.txt, and runs the
# checks. docs/architecture.md describes the targets.
PYTHON ?= python3
CONDA ?= micromamba
BIN := .venv/bin
EXTRAS := torch,tf,delta,media,hub,mlflow,dev
INSTALL := DIST_EXTRA_CONFIG=$(CURDIR)/.ci/setuptools.cfg $(BIN)/uv pip install --quiet \
	--compile-bytecode --python $(BIN)/python \
	--constraints constraints.txt --build-constraints constraints.txt

# SPARK=4.0 tests on that version of Spark, in an environment of its own. FLOORS=1 beside it also
# takes the oldest version of each other core dependency, which needs Python 3.11 for their wheels.
TEST_ENV := .venv
ifdef SPARK
TEST_ENV := .venv/spark-$(SPARK)$(if $(FLOORS),-floors)
else ifdef FLOORS
$(error FLOORS needs SPARK)
endif

.PHONY: demo install test lint api constraints wheel check-install check-oldest tools
demo: .venv/.core
	@$(BIN)/ndspark demo

install: .venv/.all

# The tests start hundreds of processes, so their Python and Java code is made ready once.
test: install tools .venv/spark-classes.jsa
ifdef SPARK
	FLOORS=$(FLOORS) .ci/overlay .venv $(TEST_ENV) $(SPARK)
endif
	$(BIN)/python -m compileall -q spark_ext ml compress jobs
	$(TEST_ENV)/bin/python -m pytest -n 2 --dist loadfile --durations 20 $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

api: install
	$(BIN)/python -m docs.reference

# Write constraints.txt again after a change to pyproject.toml, for every supported Python. Each pin
# that still fits is kept. ARGS=--upgrade moves them all, and ARGS='-P numpy' moves one.
constraints: | $(BIN)/uv
	echo uv | $(BIN)/uv pip compile --quiet pyproject.toml - --extra $(EXTRAS) \
		--universal --python-version 3.11 --no-annotate \
		--custom-compile-command 'make constraints' --output-file constraints.txt $(ARGS)

wheel: install
	rm -rf dist
	$(BIN)/uv build --quiet --wheel --build-constraints constraints.txt

# These two install what `make wheel` has built with the newest and with the oldest dependencies,
# so they do not use constraints.txt.
check-install: .venv/newer/bin/python
	PYTHON=$(CURDIR)/$< .ci/check-install $(CURDIR)/dist/*.whl

check-oldest:
	.ci/check-oldest $(CURDIR)/dist/*.whl

# The programs that tests run: an S3 server, Azure's emulator, docker-compose, a browser and
# sentence-transformers' ONNX backend.
tools: .tools/bin/weed .tools/node_modules/.bin/azurite-blob .venv/onnx-backend/.installed
	@command -v chromium >/dev/null || { \
		echo "Installing Chromium. Without root or apt-get, put a chromium on the PATH."; \
		apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -y -qq chromium >/dev/null; }

.tools/bin/weed:
	@command -v $(CONDA) >/dev/null || { echo "The tests need micromamba, or CONDA=conda."; exit 1; }
	$(CONDA) create --yes --quiet --prefix $(CURDIR)/.tools --override-channels -c conda-forge \
		seaweedfs=4.18 docker-compose=5.5.1

# Azurite 3.35 is the last that runs on Node.js 20. It waits for conda, which must create .tools.
.tools/node_modules/.bin/azurite-blob: | .tools/bin/weed
	@command -v npm >/dev/null || { echo "The tests need Node.js 20 or later, with npm."; exit 1; }
	npm install --silent --prefix .tools --no-save --ignore-scripts --no-audit --no-fund azurite@3.35.0

# The packages that are not linked are optional there, and would not fit its older transformers.
.venv/onnx-backend/.installed: .ci/onnx-backend.txt .venv/.all
	$(BIN)/python -m venv --clear --without-pip $(@D)
	$(BIN)/uv pip install --quiet --no-deps --python $(@D)/bin/python -r $<
	.ci/link-packages .venv $(@D) accelerate datasets keras kernels tensorflow timm torchvision
	@touch $@

# A class-data archive of Spark. tests/conftest.py gives it to every JVM.
.venv/spark-classes.jsa: .ci/archive_classes.py .venv/.all
	rm -f $@
	PATH=$(CURDIR)/$(BIN):$$PATH SPARK_LOCAL_IP=127.0.0.1 \
		SPARK_SUBMIT_OPTS='-XX:TieredStopAtLevel=1 -XX:+UseSerialGC -XX:ArchiveClassesAtExit=$@' \
		spark-submit --master 'local[1]' $< >$@.log 2>&1 || { cat $@.log; exit 1; }

# A newer Python, on which check-install installs the wheel.
.venv/newer/bin/python:
	$(CONDA) create --yes --quiet --prefix $(CURDIR)/.venv/newer --override-channels -c conda-forge python=3.13

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt uv

# These two empty files record when the core, and everything, was last installed.
.venv/.core: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) uv -e .
	@touch $@

.venv/.all: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) uv -e '.[$(EXTRAS)]'
	@touch $@ .venv/.core

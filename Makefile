PYTHON ?= python3
VENV ?= .venv
PEER_VENV ?= .venv-msprobe
MINDSPORE_VENV ?= .venv-mindspore
BIN := $(VENV)/bin
PACKAGE_FILES := $(sort $(shell find api analysis orchestrator report storage worker_hooks -name '*.py' -o -name '*.pyi'))
NATIVE_FILES := $(wildcard worker_hooks/kernels/*.c worker_hooks/kernels/*.h)

.PHONY: demo test test-slow test-clusters test-mindspore lint wheel-check bench bench-gpu bench-scale soak accuracy detection install FORCE

demo: install
	$(BIN)/python examples/overflow.py

test: install
	$(BIN)/pytest -q --ignore tests/clusters --ignore tests/on_mindspore -m 'not slow'

test-slow: install
	$(BIN)/pytest -q --ignore tests/clusters --ignore tests/on_mindspore -m slow

test-clusters: install $(VENV)/minio
	$(BIN)/pytest -q tests/clusters

# Its own environment has no torch. The test of a port runs its torch half in the main one.
test-mindspore: install $(MINDSPORE_VENV)/dependencies
	$(MINDSPORE_VENV)/bin/pip install --quiet --no-deps --no-build-isolation --force-reinstall .
	TORCH_PYTHON=$(abspath $(BIN)/python) $(MINDSPORE_VENV)/bin/pytest -q --confcutdir tests/on_mindspore tests/on_mindspore

$(MINDSPORE_VENV)/dependencies: pyproject.toml
	$(PYTHON) -m venv $(MINDSPORE_VENV)
	$(MINDSPORE_VENV)/bin/pip install --quiet '.[mindspore]' pytest pytest-timeout 'setuptools>=77'
	touch $@

$(VENV)/minio:
	command -v minio && mkdir $@ || micromamba create --yes --quiet --prefix $(abspath $@) --channel conda-forge minio-server

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	cd $(VENV) && bin/mypy --config-file $(CURDIR)/pyproject.toml -p probe
	$(BIN)/lint-imports --no-cache

wheel-check: install
	$(BIN)/python tests/check_installs.py

bench: install $(PEER_VENV)/installed
	$(BIN)/python benchmarks/kernel.py
	$(BIN)/python benchmarks/overhead.py --peer-python $(PEER_VENV)/bin/python $(BENCH_OPTIONS)
	$(BIN)/python benchmarks/launching.py

detection: install $(PEER_VENV)/installed
	$(BIN)/python benchmarks/detection.py --models small deep distilgpt2
	$(BIN)/python benchmarks/detection.py --models SmolLM2-135M --shapes scale --pairs 24
	$(PEER_VENV)/bin/python benchmarks/detection.py --tool msprobe --models small
	$(PEER_VENV)/bin/python benchmarks/detection.py --tool msprobe-warnings --models small

bench-gpu: install
	$(BIN)/python benchmarks/gpu.py

bench-scale: install
	$(BIN)/python benchmarks/scale.py

soak: install
	$(BIN)/python benchmarks/soak.py

accuracy: install
	$(BIN)/python benchmarks/accuracy.py

$(PEER_VENV)/installed:
	$(PYTHON) -m venv $(PEER_VENV)
	$(PEER_VENV)/bin/pip install --quiet torch==2.13.0
	$(PEER_VENV)/bin/pip install --quiet mindstudio-probe==26.2.0 'transformers>=5.27,<6'
	touch $@

install: $(VENV)/installed

$(VENV)/dependencies: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==2.13.0 'setuptools>=77'
	$(BIN)/pip install --quiet -e '.[dev]' --config-settings editable_mode=strict
	touch $@

# The editable install links file by file, so it is redone when the list of files changes.
$(VENV)/files: $(VENV)/dependencies FORCE
	@echo $(PACKAGE_FILES) | cmp -s - $@ || echo $(PACKAGE_FILES) > $@

$(VENV)/installed: $(VENV)/dependencies $(VENV)/files $(NATIVE_FILES)
	$(BIN)/pip install --quiet --no-deps --no-build-isolation -e . --config-settings editable_mode=strict
	touch $@

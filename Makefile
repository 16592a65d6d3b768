PYTHON ?= python3
VENV ?= .venv
PEER_VENV ?= .venv-msprobe
MINDSPORE_VENV ?= .venv-mindspore
PACKAGES_oldest := python=3.10 pytorch-cpu=2.7
PACKAGES_newest := python=3.13 pytorch-cpu=2.14
ON_EACH_VERSION := $(addprefix tests/,unit/test_versions.py unit/test_format.py integration/test_fault_injection.py \
	integration/test_weight_sync.py::test_a_layer_that_one_sync_leaves_out \
	cluster/test_confinement.py::test_an_embedded_launch_connects_to_and_listens_on_loopback_only)
# Hundreds of ranks start in the tests, and each would compile torch again.
unexport PYTHONDONTWRITEBYTECODE
BIN := $(VENV)/bin
ON_MINDSPORE := $(MINDSPORE_VENV)/bin/pytest -q --confcutdir tests/integration/on_mindspore
NATIVE_FILES := $(wildcard worker_hooks/kernels/*.c worker_hooks/kernels/*.h)
ONE_HOST := $(addprefix --ignore tests/,cluster conformance integration/docs_examples integration/on_mindspore hardware/on_ascend)

.PHONY: demo test test-slow test-manual test-clusters test-conformance test-versions test-oldest test-newest test-mindspore test-ascend test-ascend-double lint wheel-check bench bench-instruments bench-mindspore bench-import bench-report bench-gpu bench-scale bench-watch bench-sync bench-long differential soak alarms accuracy reported-faults silent-errors stops detection install install-for-tests install-mindspore

demo: $(VENV)/installed
	$(BIN)/python examples/overflow.py

test: install
	$(BIN)/pytest -q $(ONE_HOST) -m 'not slow' --numprocesses 2 --dist loadfile

test-slow: install $(VENV)/peer
	$(BIN)/pytest -q $(ONE_HOST) -m slow

test-manual: install install-mindspore
	$(BIN)/pytest -q tests/integration/docs_examples
	$(ON_MINDSPORE) tests/integration/on_mindspore/test_docs_examples.py

test-clusters: install $(VENV)/minio
	$(BIN)/pytest -q tests/cluster

test-conformance: install $(VENV)/conformance
	$(BIN)/pytest -q tests/conformance $(CONFORMANCE_OPTIONS)

test-versions: test-oldest test-newest

# The package is built from a copy, since other targets build in this folder meanwhile.
# A wheel would load the system's C++ library, which is too old for conda-forge's torch.
test-oldest test-newest: test-%: .venv-%/dependencies
	copy=$$(mktemp -d) && cp -a pyproject.toml README.md src orchestrator storage worker_hooks $$copy && \
		.venv-$*/bin/pip install --quiet --no-build-isolation $$copy && rm -rf $$copy
	LD_PRELOAD=$(abspath .venv-$*/lib/libstdc++.so.6) .venv-$*/bin/python -m pytest -q -p no:cacheprovider -m 'not slow' $(ON_EACH_VERSION)

.PRECIOUS: .venv-%/dependencies
.venv-%/dependencies: tests/versions/%.txt
	micromamba create --yes --quiet --prefix $(abspath $(@D)) --channel conda-forge pip 'setuptools>=77' $(PACKAGES_$*)
	$(@D)/bin/pip install --quiet --requirement $< pytest pytest-timeout hypothesis
	touch $@

# On real NPUs, in an environment with CANN, torch_npu, pytest-timeout and this package. Once for each overflow mode.
test-ascend:
	for mode in 1 0; do INF_NAN_MODE_ENABLE=$$mode $(PYTHON) -m pytest -q --confcutdir tests/hardware/on_ascend tests/hardware/on_ascend || exit; done

test-ascend-double: install
	PYTHONPATH=$(CURDIR)/tests/hardware/on_ascend/double $(BIN)/pytest -q --confcutdir tests/hardware/on_ascend tests/hardware/on_ascend

# Its own environment has no torch. The test of a port runs its torch half in the main one.
test-mindspore: install install-mindspore
	TORCH_PYTHON=$(abspath $(BIN)/python) $(ON_MINDSPORE) tests/integration/on_mindspore --ignore-glob '*/test_docs_examples.py'

install-mindspore: $(MINDSPORE_VENV)/dependencies
	$(MINDSPORE_VENV)/bin/pip install --quiet --no-deps --no-build-isolation --force-reinstall .

$(MINDSPORE_VENV)/dependencies: pyproject.toml
	$(PYTHON) -m venv $(MINDSPORE_VENV)
	$(MINDSPORE_VENV)/bin/pip install --quiet '.[mindspore]' pytest pytest-timeout 'setuptools>=77'
	$(MINDSPORE_VENV)/bin/pip install --quiet --no-deps mindnlp==0.5.1
	touch $@

# The real msprobe, kept off the environment's path. Tests give it to the processes that need it.
$(VENV)/peer: $(VENV)/dev
	$(BIN)/pip install --quiet --upgrade --no-deps --target $@ mindstudio-probe==26.2.0
	touch $@

# Training stacks at pinned versions, also off the path. They use the environment's own torch, Ray and transformers.
$(VENV)/conformance: tests/conformance/requirements.txt | $(VENV)/dev
	rm -rf $@
	$(BIN)/pip install --quiet --no-deps --target $@ --requirement $<
	touch $@

$(VENV)/minio:
	command -v minio && mkdir $@ || micromamba create --yes --quiet --prefix $(abspath $@) --channel conda-forge minio-server

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy src/probe
	$(BIN)/lint-imports --no-cache

wheel-check: install
	$(BIN)/python tests/helpers/check_installs.py

bench: install $(PEER_VENV)/installed
	$(BIN)/python benchmarks/kernel.py
	$(BIN)/python benchmarks/steady_state.py
	$(BIN)/python benchmarks/overhead.py --peer-python $(PEER_VENV)/bin/python $(BENCH_OPTIONS)
	$(BIN)/python benchmarks/launching.py

detection: install $(PEER_VENV)/installed
	$(BIN)/python benchmarks/detection.py --models small deep distilgpt2
	$(BIN)/python benchmarks/detection.py --models SmolLM2-135M --shapes scale --pairs 24
	$(PEER_VENV)/bin/python benchmarks/detection.py --tool msprobe --models small
	$(PEER_VENV)/bin/python benchmarks/detection.py --tool msprobe-warnings --models small

bench-mindspore: install-mindspore
	$(MINDSPORE_VENV)/bin/python benchmarks/overhead.py --steps 5 --rounds 3 $(BENCH_OPTIONS)

bench-instruments: install
	$(BIN)/python benchmarks/overhead.py --models wide --tools '10th|module' --rounds 3
	$(BIN)/python benchmarks/overhead.py --tools self-check --steps 1 --rounds 1

bench-import: install $(PEER_VENV)/installed
	$(BIN)/python benchmarks/importing.py --peer-python $(PEER_VENV)/bin/python

bench-report: install
	$(BIN)/python benchmarks/report.py

bench-gpu: install
	$(BIN)/python benchmarks/gpu.py

bench-scale: install
	$(BIN)/python benchmarks/scale.py

bench-watch: install
	$(BIN)/python benchmarks/watching.py

bench-sync: install
	$(BIN)/python benchmarks/weight_sync.py

bench-long: install
	$(BIN)/python benchmarks/long_run.py

differential: install
	$(BIN)/python tests/helpers/differential.py

soak: install
	$(BIN)/python benchmarks/soak.py

alarms: install
	$(BIN)/python benchmarks/alarms.py

accuracy: install
	$(BIN)/python benchmarks/accuracy.py

reported-faults: install
	$(BIN)/python benchmarks/reported_faults.py

silent-errors: install
	$(BIN)/pip install -q --no-deps --upgrade --target $(VENV)/silent -r benchmarks/silent/requirements.txt
	PYTHONPATH=$(VENV)/silent $(BIN)/python benchmarks/silent_errors.py

stops: install
	$(BIN)/python benchmarks/stops.py

$(PEER_VENV)/installed:
	$(PYTHON) -m venv $(PEER_VENV)
	$(PEER_VENV)/bin/pip install --quiet torch==2.13.0
	$(PEER_VENV)/bin/pip install --quiet mindstudio-probe==26.2.0 'transformers>=5.27,<6'
	touch $@

install: $(VENV)/installed $(VENV)/dev

install-for-tests: $(addprefix $(VENV)/,peer minio conformance) $(MINDSPORE_VENV)/dependencies \
	.venv-oldest/dependencies .venv-newest/dependencies

$(VENV)/torch:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==2.13.0 'setuptools>=77'
	touch $@

# All that the demo needs. Only a change to the C files or the dependencies calls for it again.
$(VENV)/installed: $(VENV)/torch pyproject.toml $(NATIVE_FILES)
	$(BIN)/pip install --quiet --no-build-isolation --editable .
	touch $@

$(VENV)/dev: pyproject.toml | $(VENV)/installed
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

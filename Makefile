PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Byte-compiling every module is most of an install, so Python caches just those that it uses.
INSTALL := -m pip install --quiet --no-compile
# Given in the environment, it also pins what pip installs in order to build a package.
LOCK ?= constraints.txt
unexport PYTHONDONTWRITEBYTECODE

TORCHES := 2.9.1 2.13.0
# The CPU build of 2.13.0 cannot load torchvision, so those tests skip there.
# The oldest torch comes with the oldest libraries that the extras allow.
WITH_2.9.1 := torchvision==0.24.1 torchao==0.15.0 timm rich==13.8.0 jinja2==3.1.6 plotly==5.20.0 tensorboard==2.18.0 lightning==2.6.0

.PHONY: demo test test-fast test-device test-latest lock test-torch $(TORCHES:%=test-torch-%) lint bench docs api

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp per extra, so that the demo does not wait for the test tools.
$(VENV)/.%: pyproject.toml $(LOCK) | $(BIN)/python
	$(if $(LOCK),PIP_CONSTRAINT=$(LOCK)) $(BIN)/python $(INSTALL) --editable ".[$*]" $(PINS)
	touch $@

demo: $(VENV)/.demo
	$(BIN)/python examples/route_then_remove.py

EXTRA ?= dev
# `simulated` needs no GPU: see tests/simulated_device.
DEVICE ?= cpu
test: $(VENV)/.$(EXTRA)
	$(BIN)/python -m pytest -q -n 2 --dist worksteal --device $(DEVICE) $(ONLY)

# Everything that is not marked slow. It starts no other process and downloads nothing.
test-fast: $(VENV)/.$(EXTRA)
	$(BIN)/python -m pytest -q -n 2 --dist worksteal --device $(DEVICE) -m "not slow" $(ONLY)

# The core of the suite, on a second device that has its own autograd thread.
DEVICE_CORE := devices routing batches example_gradients rewriting capturing stacks
test-device:
	$(MAKE) test-fast DEVICE=simulated ONLY="$(DEVICE_CORE:%=tests/%) --ignore tests/routing/test_chains.py"

# The newest release of everything, in an environment that is made anew.
test-latest:
	rm -rf .venv-latest
	$(MAKE) test VENV=.venv-latest LOCK=

# Pin the versions that `make test-latest` has just passed with.
lock:
	{ echo "# The versions that the tests have passed with. Written by 'make lock'."; \
	  .venv-latest/bin/python -m pip freeze --exclude-editable --all --exclude pip; } > constraints.txt

test-torch: $(TORCHES:%=test-torch-%)

# Each torch brings its own CUDA libraries, so the lock file serves without those.
$(TORCHES:%=test-torch-%): test-torch-%:
	mkdir -p .venv-torch-$*
	grep -viE '^(nvidia-|cuda-|triton=|torch(vision)?=|$(subst $() ,|,$(foreach pin,torch $(WITH_$*),$(firstword $(subst =, ,$(pin)))=)))' \
	  constraints.txt > .venv-torch-$*/constraints.txt
	$(MAKE) test VENV=.venv-torch-$* EXTRA=test LOCK=.venv-torch-$*/constraints.txt PINS="torch==$* $(WITH_$*)"

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python .ci/check_imports.py

$(VENV)/rivals: benchmarks/rivals.txt | $(BIN)/python
	$(BIN)/python $(INSTALL) --no-deps --upgrade --target $@ --requirement $<
	touch $@

bench: $(VENV)/.dev $(VENV)/rivals
	$(BIN)/python -m benchmarks $(ONLY)

docs: $(VENV)/.dev
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

# Accept a change of the public names or signatures. Read the diff before committing it.
api: $(VENV)/.dev
	$(BIN)/python -m tests.test_api

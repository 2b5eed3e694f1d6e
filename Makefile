# Each target sets up what it needs: system packages, a virtual environment and the C extensions.
#
#   make wheel        build a wheel that needs no compiler, into dist/
#   make demo         fine-tune a model in a small pool; ARGS=--help lists the options
#   make test         run the tests; ARGS goes to pytest
#   make test-all     also run test-lowest and the costly repeats: devices, service, nodes, installs
#   make test-lowest  test with each dependency but torch at its lowest version; ARGS goes to pytest
#   make test-gpu     check a GPU in ten minutes, installing nothing; ARGS=--help
#   make sanitize     run the native tests under AddressSanitizer and UBSan; ARGS goes to pytest
#   make soak         train on a faulty simulated disk for ten minutes; ARGS=--help
#   make bench        the headline table, in 20 minutes; ARGS=--all for all of docs/performance.md
#   make learning     compare the losses at each state_bits, and rewrite docs/learning.md
#   make lint         check style, types, layers and the C
#   make clean        remove what was built, but keep the virtual environment

PYTHON ?= python3
VENV ?= .venv
ARGS ?=

BIN := $(VENV)/bin
LOWEST := $(VENV)-lowest
WHEEL := $(VENV)-wheel
DIST ?= dist
# Many tests wait for a drive or a process, so there are more workers than cores.
WORKERS ?= $(shell expr $$(nproc) + 2)
IN_PARALLEL := -m pytest --numprocesses $(WORKERS) --dist worksteal
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python $(IN_PARALLEL)
# Those that lean most on other packages.
LOWEST_TESTS := tests/hf --ignore tests/hf/test_real_models.py tests/cli tests/engine/test_config.py
LOWEST_TESTS += tests/checkpoint/test_export.py tests/checkpoint/test_extra.py
LOWEST_TESTS += tests/service/test_metrics.py tests/service/test_protocol.py tests/store/test_values.py
SOURCES := pyproject.toml setup.py constraints.txt $(wildcard native/*.py native/*/*.[ch])
# Removing a source file shows only in its folder's date.
SOURCES += $(sort $(dir $(wildcard native/*/*.c)))
EXTENSIONS := $(wildcard swapstore/aio/_native*.so swapstore/kernels/_native*.so)
IF_UNBUILT := $(if $(word 2,$(EXTENSIONS)),,unbuilt)

.PHONY: wheel demo test test-all test-lowest test-gpu sanitize soak bench learning lint clean
.PHONY: system unbuilt
.NOTPARALLEL:

demo: $(VENV)/.installed-hf
	@$(BIN)/python examples/finetune.py $(ARGS)

wheel: $(WHEEL)/.installed
	$(WHEEL)/bin/python scripts/wheel.py $(DIST)

# The mock accelerator needs a process of its own. With ARGS, only one run is made.
test: $(VENV)/.installed-dev
	@sh scripts/system-packages.sh $(BIN)/python test
	$(PYTEST) $(ARGS)
	$(if $(ARGS),,$(PYTEST) -m mock tests/paging/device)

test-all: test test-lowest
	@sh scripts/system-packages.sh $(BIN)/python test-all
	$(PYTEST) -m "repeat and not (mock or gpu)"
	$(PYTEST) -m mock
	$(BIN)/python scripts/gpu_check.py --rehearse
	$(MAKE) sanitize ARGS='-m "not (gpu or mock)"'

test-lowest: $(LOWEST)/.installed
	OMP_NUM_THREADS=1 $(LOWEST)/bin/python $(IN_PARALLEL) $(or $(ARGS),$(LOWEST_TESTS))

test-gpu:
	$(if $(wildcard $(VENV)/.installed-dev),$(BIN)/python,$(PYTHON)) scripts/gpu_check.py $(ARGS)

sanitize: $(VENV)/.installed-dev
	@sh scripts/system-packages.sh $(BIN)/python sanitize
	$(BIN)/python scripts/sanitize.py $(ARGS)

soak: $(VENV)/.installed-dev
	PYTHONPATH=tests $(BIN)/python -m faults.soak $(ARGS)

# DeepSpeed compiles its operators on first use, with the environment's ninja and libaio's headers.
bench: $(VENV)/.installed-bench
	@sh scripts/system-packages.sh $(BIN)/python bench
	$(BIN)/python bench/compare.py $(ARGS)

learning: $(VENV)/.installed-bench
	$(BIN)/python bench/learning.py $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python scripts/check_c.py

clean:
	rm -rf build dist *.egg-info .benchmarks .hypothesis .*_cache
	rm -f $(EXTENSIONS) $(VENV)/.installed-*
	find bench examples native scripts swapstore tests -name __pycache__ -prune -exec rm -rf {} +

system:
	@sh scripts/system-packages.sh "$(if $(wildcard $(BIN)/pip),$(BIN)/python,$(PYTHON))"

$(BIN)/pip: | system
	$(PYTHON) -m venv $(VENV)

# The stem names the extra. The constraints keep pip from taking another torch.
$(VENV)/.installed-%: $(SOURCES) $(IF_UNBUILT) | $(BIN)/pip
	$(BIN)/python -m pip install --constraint constraints.txt --editable ".[$*]"
	@touch $(VENV)/.installed-hf $@

$(WHEEL)/.installed: | system
	$(PYTHON) -m venv $(WHEEL)
	$(WHEEL)/bin/python -m pip install auditwheel build patchelf 'ziglang>=0.13'
	@touch $@

$(LOWEST)/.installed: pyproject.toml scripts/lowest.py | $(VENV)/.installed-dev
	$(BIN)/python scripts/lowest.py $(LOWEST)
	@touch $@

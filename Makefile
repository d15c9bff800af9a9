PYTHON ?= python3
VENV ?= .venv
export PATH := $(abspath $(VENV))/bin:$(PATH)
PYTEST = "$(VENV)/bin/pytest" --dist loadfile --no-loadscope-reorder
# The longest come first.
SYSTEM_TESTS = tests/webui/test_webui_browser.py $(addprefix tests/deployment/,test_slurm.py test_packaging.py test_floors.py)

.PHONY: demo install bytecode test test-fast test-system test-cuda lint lint-deployment format

demo: install
	"$(VENV)/bin/accelerate" launch scripts/train_cosyvoice.py

install: $(VENV)/.installed

# The tests start Python hundreds of times, which may be set to keep no bytecode of its own.
bytecode: $(VENV)/.installed-dev
	"$(VENV)/bin/python" -m compileall -q -x /stored/ data_prep exporting inference llm_training modeling scripts tests training trainyard webui

test: bytecode $(VENV)/transformers4/.installed
	$(PYTEST) --numprocesses 2 -m "not system" $(ARGS)

test-fast: bytecode $(VENV)/transformers4/.installed
	$(PYTEST) --numprocesses 2 -m "not system" --fast $(ARGS)

# The browser, SLURM and installations. The worker with SLURM mostly waits, so there is a third.
test-system: bytecode $(VENV)/floors/.installed
	$(PYTEST) --numprocesses 3 -m system $(SYSTEM_TESTS) $(ARGS)

test-cuda: bytecode
	TRAINYARD_TEST_CUDA=1 "$(VENV)/bin/pytest" tests/cuda $(ARGS)

lint: $(VENV)/.installed-dev
	"$(VENV)/bin/ruff" check .
	"$(VENV)/bin/ruff" format --check .
	"$(VENV)/bin/lint-imports" --no-cache
	"$(VENV)/bin/mypy"

# Needs hadolint and shellcheck on the PATH.
lint-deployment:
	hadolint Dockerfile
	shellcheck --external-sources slurm/*.sbatch .ci/run

format: $(VENV)/.installed-dev
	"$(VENV)/bin/ruff" format .

$(VENV)/.installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv "$(VENV)"
	"$(VENV)/bin/pip" install -r requirements.txt
	touch "$@"

$(VENV)/.installed-dev: $(VENV)/.installed requirements-dev.txt
	"$(VENV)/bin/pip" install -r requirements-dev.txt
	touch "$@"

# Other versions of some packages, each set in a folder of its own. Tests import few of their files, so none is compiled.
$(VENV)/%/.installed: requirements-%.txt | $(VENV)/.installed-dev
	rm -rf "$(@D)"
	"$(VENV)/bin/pip" install --no-deps --no-compile --target "$(@D)" -r "$<"
	touch "$@"

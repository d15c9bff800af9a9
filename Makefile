PYTHON ?= python3
VENV ?= .venv
export PATH := $(abspath $(VENV))/bin:$(PATH)

.PHONY: demo install test test-fast test-cuda lint lint-deployment format

demo: install
	"$(VENV)/bin/accelerate" launch scripts/train_cosyvoice.py

install: $(VENV)/.installed

test: $(VENV)/.installed-dev
	"$(VENV)/bin/pytest" --numprocesses 2 --dist loadfile --no-loadscope-reorder $(ARGS)

test-fast: $(VENV)/.installed-dev
	"$(VENV)/bin/pytest" --numprocesses 2 --dist loadfile --no-loadscope-reorder --fast $(ARGS)

test-cuda: $(VENV)/.installed-dev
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

$(VENV)/.installed-dev: $(VENV)/.installed requirements-dev.txt requirements-transformers4.txt requirements-floors.txt
	"$(VENV)/bin/pip" install -r requirements-dev.txt
	"$(VENV)/bin/pip" install --no-deps --upgrade --target "$(VENV)/transformers4" -r requirements-transformers4.txt
	rm -rf "$(VENV)/floors"
	"$(VENV)/bin/pip" install --no-deps --no-compile --target "$(VENV)/floors" -r requirements-floors.txt
	touch "$@"

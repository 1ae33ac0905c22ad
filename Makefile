PYTHON ?= python3
BIN := .venv/bin

.PHONY: train talk test test-gpu lint browser

train: .venv/.installed
	$(BIN)/python train.py $(ARGS)

talk: .venv/.installed-serve
	$(BIN)/voicegraft serve examples/assistant/voice $(ARGS)

test: .venv/.installed-dev browser
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist loadfile $(ARGS)

# It installs nothing, since a GPU node often has no network: it takes .venv if there is one, or else $(PYTHON).
test-gpu:
	HF_HUB_OFFLINE=1 $(firstword $(wildcard $(BIN)/python) $(PYTHON)) -m pytest -rs tests/test_gpu.py $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The web page is tested in Chromium: the system's, or else Playwright's own.
browser: .venv/.installed-dev
	@command -v chromium > /dev/null \
	  || { [ "$$(id -u)" = 0 ] && apt-get update -qq && apt-get install -qqy --no-install-recommends chromium; } \
	  || $(BIN)/playwright install chromium

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e .
	touch $@

.venv/.installed-serve: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e ".[serve]"
	touch $@ .venv/.installed

# Python compiles what is imported anyway, and that is a small part of these gigabytes.
.venv/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --no-compile -e ".[dev]"
	touch $@ .venv/.installed .venv/.installed-serve

PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: install demo test test-oldest test-newest kill-test lint benchmark gpu-check

install: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: $(READY)
	$(BIN)/accelerate launch recipes/grpo_gsm8k.py $(ARGS)

test: $(READY)
	$(BIN)/pytest -q --numprocesses 2 $(ARGS)

# The two ends of pyproject.toml's version ranges, each in an environment of its own.
test-oldest: PINS = --constraint constraints-oldest.txt
test-oldest test-newest: test-%:
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/pip install --quiet --upgrade --upgrade-strategy eager $(PINS) --editable ".[dev]"
	.venv-$*/bin/pytest -q --numprocesses 2 $(ARGS)

# `make test` kills each trainer twice.
kill-test: $(READY)
	KILLS=20 $(BIN)/pytest -q --numprocesses 2 tests/survival/test_kills.py $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: $(READY)
	$(BIN)/python -m benchmarks $(ARGS)

# Downloads nothing, so it runs in .venv where there is one and in the machine's own Python otherwise.
gpu-check:
	$(if $(wildcard $(READY)),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu_check $(ARGS)

PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# The tests' small fits gain nothing from threads, so the cores go to separate workers.
PYTEST = OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal

.PHONY: demo test lint docs test-slow benchmark

demo: $(VENV)/.plot
	$(BIN)/python examples/plot_demo.py

test: $(VENV)/.test
	$(PYTEST)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: $(VENV)/.docs
	$(BIN)/sphinx-build --quiet --fail-on-warning docs docs/_build

test-slow: $(VENV)/.test
	$(PYTEST) -m slow

benchmark: $(VENV)/.benchmark
	$(BIN)/python -m benchmarks.speed $(or $(DATA),$(error Set DATA to the folder of adult.csv))

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra that has been installed.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@

PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv

.PHONY: demo test test-data lint

$(VENV)/installed: setup.py
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --no-compile --editable ".[dev]"
	touch $@

demo: $(VENV)/installed
	EUSR_OFFLINE=1 $(VENV)/bin/python examples/demo.py

test: $(VENV)/installed
	$(VENV)/bin/python -m pytest -n 2

test-data: $(VENV)/installed
	$(VENV)/bin/python tests/fetch_data.py .test_data

lint: $(VENV)/installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/lint-imports --no-cache
	$(VENV)/bin/mypy

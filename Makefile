PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

.PHONY: serve test test-operations lint hub

serve: $(INSTALLED)
	$(BIN)/demur serve

test: $(INSTALLED)
	$(PYTEST)

test-operations: $(INSTALLED)
	$(BIN)/pip install --quiet --editable '.[operations]'
	PATH="$(CURDIR)/$(BIN):$$PATH" $(PYTEST) tests/operations

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

hub: $(INSTALLED)
	$(BIN)/pip install --quiet --editable '.[hub]'

benchmark-%: $(INSTALLED)
	$(BIN)/pip install --quiet --editable '.[bench]'
	$(BIN)/python -m benchmarks.$* $(OPTIONS)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable '.[dev]'
	touch $@

PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
TOOLS := .venv/tools-installed
CPU_INDEX := https://download.pytorch.org/whl/cpu
# The tests start many processes, and each would compile the package again without its bytecode.
PYTEST := OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/pytest --numprocesses 2 --dist loadfile

.PHONY: serve test test-slow test-operations lint hub

serve: $(INSTALLED)
	$(BIN)/demur serve

test: $(TOOLS)
	$(PYTEST) -m 'not slow'

test-slow: $(TOOLS)
	$(PYTEST) -m slow

test-operations: $(TOOLS)
	$(BIN)/pip install --quiet --editable '.[operations]'
	PATH="$(CURDIR)/$(BIN):$$PATH" $(PYTEST) tests/operations

lint: $(TOOLS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

hub: $(INSTALLED)
	$(BIN)/pip install --quiet --editable '.[hub]'

benchmark-%: $(TOOLS)
	$(BIN)/pip install --quiet --editable '.[bench]'
	$(BIN)/python -m benchmarks.$* $(OPTIONS)

# On Linux, PyPI's torch brings gigabytes of CUDA libraries, so a machine without NVIDIA's driver
# gets the CPU build. torchvision comes with it, since PyPI's cannot be added to that build later.
$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	@if [ "$$(uname)" = Linux ] && [ ! -e /dev/nvidiactl ] && ! command -v nvidia-smi >/dev/null \
		&& ! $(BIN)/pip show --quiet torch 2>/dev/null; then \
		$(BIN)/pip install --no-deps --retries 0 --timeout 10 --index-url $(CPU_INDEX) torch torchvision \
		|| echo "The CPU build of torch is out of reach, so the larger one will be installed."; \
	fi
	$(BIN)/pip install --editable .
	touch $@

$(TOOLS): $(INSTALLED)
	$(BIN)/pip install --editable '.[dev]'
	touch $@

PYTHON ?= python3
BIN := .venv/bin
OLD_TOKENIZERS := build/tokenizers-0.23
BENCH = $(BIN)/python -m benchmarks $(if $(DATA),--data "$(DATA)") $(ONLY)
OLDEST_TOKENIZERS := build/tokenizers-0.21
TRANSFORMERS := build/transformers-5.27

.PHONY: setup demo test bench bench-peers check-exports

setup: .venv/.installed

# torch goes first, so that no other package chooses its build.
.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.developing: .venv/.installed
	$(BIN)/pip install --quiet --editable ".[dev,ray,s3,gigatoken]"
	touch $@

# The release that transformers requires. On PYTHONPATH it stands in front of the installed one.
$(OLD_TOKENIZERS): | .venv/.installed
	$(BIN)/pip install --quiet --no-deps --target $@ "tokenizers>=0.23,<0.24"

# The oldest that we allow.
$(OLDEST_TOKENIZERS): | .venv/.installed
	$(BIN)/pip install --quiet --no-deps --target $@ tokenizers==0.21.0

# transformers with the tokenizers that it requires. What else it needs comes with `dev`.
$(TRANSFORMERS): | .venv/.installed
	$(BIN)/pip install --quiet --no-deps --no-compile --target $@ "transformers==5.27.*" safetensors "tokenizers==0.23.*"

demo: .venv/.installed
	$(BIN)/corpus build configs/demo.toml --lock manifests/demo.lock --dir build/demo
	$(BIN)/corpus status --dir build/demo
	$(BIN)/python examples/demo.py build/demo
	@echo "Now a filter. Its rules are compiled on their first run, which takes some seconds."
	$(BIN)/corpus build configs/demo-filter.toml --lock manifests/demo-filter.lock --dir build/demo-filter
	$(BIN)/corpus filter --dir build/demo-filter
	$(BIN)/corpus explain web.jsonl:3 --dir build/demo-filter
	$(BIN)/corpus report --dir build/demo-filter

test: .venv/.developing $(OLD_TOKENIZERS) $(OLDEST_TOKENIZERS) $(TRANSFORMERS)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	PYTHONPATH=$(abspath $(OLD_TOKENIZERS)) $(BIN)/pytest --quiet -n 2 -m tokenizers
	PYTHONPATH=$(abspath $(OLDEST_TOKENIZERS)) $(BIN)/pytest --quiet -n 2 -m tokenizers
	PYTHONPATH=$(abspath $(TRANSFORMERS)) $(BIN)/pytest --quiet -m transformers
	$(BIN)/pytest --quiet -n 2 --dist worksteal
	NUMBA_BOUNDSCHECK=1 $(BIN)/pytest --quiet -n 2 -m kernels

bench: .venv/.developing $(OLD_TOKENIZERS)
	$(BENCH)

bench-peers: .venv/.developing $(OLD_TOKENIZERS)
	$(BENCH) --peers

check-exports: .venv/.developing
	$(BIN)/python -m benchmarks.check_exports

PYTHON ?= python3
BIN := .venv/bin
# The tests start hundreds of processes, and each would compile all that it imports. pip leaves that to the first of them.
unexport PYTHONDONTWRITEBYTECODE
INSTALL = $(BIN)/pip install --quiet --no-compile
OLD_TOKENIZERS := build/tokenizers-0.23
BENCH = $(BIN)/python -m benchmarks $(if $(DATA),--data "$(DATA)") $(if $(WARC),--warc "$(WARC)") $(ONLY)
OLDEST_TOKENIZERS := build/tokenizers-0.21
TRANSFORMERS := build/transformers-5.27
TRAINERS := build/accelerate-1.16-lightning-2.6-torchtitan-0.3

SIDE_CHECKS := on-old-tokenizers on-oldest-tokenizers with-bounds-checks types with-transformers
SIDE_PYTEST = $(BIN)/pytest --quiet -p no:cacheprovider

.PHONY: setup demo test test-integrations with-trainers with-services bench bench-peers check-exports $(SIDE_CHECKS)

setup: .venv/.installed

# torch goes first, so that no other package chooses its build.
.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(INSTALL) torch==2.13.0
	$(INSTALL) --editable .
	touch $@

.venv/.developing: .venv/.installed
	$(INSTALL) --editable ".[dev,ray,slurm,s3,gigatoken]"
	touch $@

# The release that transformers requires. On PYTHONPATH it stands in front of the installed one.
$(OLD_TOKENIZERS): | .venv/.installed
	$(INSTALL) --no-deps --target $@ "tokenizers>=0.23,<0.24"

# The oldest that we allow.
$(OLDEST_TOKENIZERS): | .venv/.installed
	$(INSTALL) --no-deps --target $@ tokenizers==0.21.0

# transformers with the tokenizers that it requires. What else it needs comes with `dev`.
$(TRANSFORMERS): | .venv/.installed
	$(INSTALL) --no-deps --target $@ "transformers==5.27.*" safetensors "tokenizers==0.23.*"

# The trainers, and the little that they import beyond `dev`. torchtitan 0.4 needs a newer torch.
$(TRAINERS): | .venv/.installed
	$(INSTALL) --no-deps --target $@ "accelerate==1.16.*" "psutil==7.2.*" \
		"lightning==2.6.*" "lightning-utilities==0.15.*" "torchmetrics==1.9.*" \
		"torchtitan==0.3.*" "torchdata==0.11.*" "tyro==1.*" docstring-parser typeguard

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
	$(MAKE) --no-print-directory --jobs 2 --output-sync $(SIDE_CHECKS)
	$(BIN)/pytest --quiet -n 2 --dist worksteal -m "not integration"

# Against real trainers, Ray, Slurm and torchrun; with kills and several builders; and the guides as written.
test-integrations: .venv/.developing $(TRANSFORMERS) $(TRAINERS)
	$(MAKE) --no-print-directory --jobs 2 --output-sync with-trainers with-services

with-services:
	$(SIDE_PYTEST) -n 2 --dist loadfile -m integration

# Each takes one core, so `make test` runs two at a time.
on-old-tokenizers:
	PYTHONPATH=$(abspath $(OLD_TOKENIZERS)) $(SIDE_PYTEST) -m tokenizers

on-oldest-tokenizers:
	PYTHONPATH=$(abspath $(OLDEST_TOKENIZERS)) $(SIDE_PYTEST) -m tokenizers

with-bounds-checks:
	NUMBA_BOUNDSCHECK=1 $(SIDE_PYTEST) -m kernels

types:
	$(BIN)/mypy

with-trainers: $(TRANSFORMERS) $(TRAINERS)
	PYTHONPATH=$(abspath $(TRAINERS)):$(abspath $(TRANSFORMERS)) $(SIDE_PYTEST) -m trainers tests/trainers

with-transformers:
	PYTHONPATH=$(abspath $(TRANSFORMERS)) $(SIDE_PYTEST) -m transformers

bench: .venv/.developing $(OLD_TOKENIZERS)
	$(BENCH)

bench-peers: .venv/.developing $(OLD_TOKENIZERS)
	$(BENCH) --peers

check-exports: .venv/.developing
	$(BIN)/python -m benchmarks.check_exports

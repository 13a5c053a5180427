PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal
READY := .venv/.installed
EMULATED := PYTHONPATH=$(PYTHONPATH:%=%:)$(CURDIR)/tests/emulated/site
CUDA_TESTS = $(shell grep -rl --include='test_*.py' 'mark\.cuda' tests)

.PHONY: gpu demo evidence scoreboard predictions test test-triton test-slow sweep lint

demo: $(READY)
	$(BIN)/meshwright train --model HuggingFaceTB/SmolLM2-135M --mesh $(or $(MESH),dp=2) \
		--steps 20 --batch-size 4 --seq-len 128 --lr 1e-4 --clip-grad-norm 1

# It installs nothing: PYTHON is one that has torch for CUDA and our other dependencies.
gpu:
	$(PYTHON) benchmarks/gpu.py $(or $(REPORT),runs/gpu.md) $(if $(MODEL),--model $(MODEL)) \
		$(if $(PARTS),--parts $(PARTS))

evidence: $(READY)
	$(BIN)/python benchmarks/evidence.py runs/evidence

scoreboard: $(READY)
	rm -rf runs/scoreboard
	$(BIN)/python benchmarks/scoreboard.py runs/scoreboard --write

predictions: $(READY)
	$(BIN)/python benchmarks/predictions.py
	$(BIN)/python benchmarks/published.py

test: $(READY)
	$(PYTEST) -m "not cuda and not triton and not slow and not sweep"
	$(EMULATED) $(PYTEST) -m "cuda and not slow and not sweep" $(CUDA_TESTS)

test-triton: $(READY) .triton
	$(EMULATED):$(CURDIR)/.triton $(PYTEST) -m triton tests/cuda/test_triton.py

test-slow: $(READY)
	$(BIN)/pytest -m slow

sweep: $(READY)
	$(PYTEST) -m sweep

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# torch goes first, so that the project's range of versions does not pick another.
$(READY): pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install torch==2.13.0
	$(BIN)/pip install -e ".[dev]"
	touch $@

# Apart from .venv, so that no other test sees it. It is the version for torch 2.13.
.triton: | $(READY)
	$(BIN)/pip install --no-deps --target $@.part --upgrade triton==3.7.1
	mv $@.part $@

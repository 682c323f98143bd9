# Every target sets up .venv itself. PYTHON is the interpreter that creates it.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin

.PHONY: help demo test lint bench

help:
	@echo "make demo [FILE=clip.mp4] [PLOT=demo.png]   every kind of skipping beside dense PyTorch"
	@echo "make test                                   the test suite"
	@echo "make lint                                   ruff, mypy and import-linter"
	@echo "make bench [W=M1]                           every benchmark, or one"

demo: $(VENV)/.installed-demo
	@$(BIN)/skimconv demo $(if $(FILE),"$(FILE)") $(if $(PLOT),--plot "$(PLOT)")

test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: $(VENV)/.installed-bench
	$(BIN)/python -m benchmarks $(W)

# pip is the last thing that venv writes, so an interrupted creation is tried again.
$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# One stamp per extra. An existing environment is installed into, never rebuilt.
$(VENV)/.installed-%: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/python -m pip install --constraint constraints.txt --editable ".[$*]"
	@touch $@

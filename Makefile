# Every target sets up .venv itself. PYTHON is the interpreter that creates it.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
ZOO := $(VENV)/zoo

.PHONY: help demo test test-gpu test-wine test-aarch64 fuzz lint bench zoo

help:
	@echo "make demo [FILE=clip.mp4] [PLOT=demo.png]   every kind of skipping beside dense PyTorch"
	@echo "make test                                   the test suite"
	@echo "make test-gpu                               the test suite on a CUDA device"
	@echo "make test-wine, make test-aarch64           some of it and the fuzzer, as Windows or on ARM"
	@echo "make fuzz [CASES=100000] [SEED=0]           random calls against the reference"
	@echo "make fuzz SUBJECT=models CASES=5000         random models against eager PyTorch"
	@echo "make fuzz SUBJECT=files CASES=20000         damaged and forged files for load"
	@echo "make lint                                   ruff, mypy and import-linter"
	@echo "make bench [W=M1] [DEVICE=cuda]             every benchmark, or one; on the CPU, or a GPU"
	@echo "make zoo [N=yolo]                           optimize on deployed networks, or on one"
	@echo "make zoo N=z2                               Masked on them; z3, z4 and drift are Stream"
	@echo "make zoo N=z5:load                          a saved model's start; N=callers is two threads"

demo: $(VENV)/.installed-demo
	@$(BIN)/skimconv demo $(if $(FILE),"$(FILE)") $(if $(PLOT),--plot "$(PLOT)")

# The two workers must not spin on each other's core. They share tests/conftest.py's kernel cache.
# Without bytecode, each of the tests' many child processes would compile the package again.
test: $(VENV)/.installed-dev
	OMP_WAIT_POLICY=PASSIVE PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest -n 2 --dist worksteal

test-gpu: $(VENV)/.installed-dev
	$(BIN)/python -m pytest --device cuda

# The script installs that platform's Python and wheels, and also takes pytest's arguments.
test-wine test-aarch64: test-%:
	scripts/emulated.sh $*

# Its thousands of kernels would push all others out of the user's cache.
fuzz: $(VENV)/.installed-dev
	SKIMCONV_CACHE_DIR=$(VENV)/fuzz-kernels PYTHONPATH=tests $(BIN)/python -m fuzz \
		$(if $(CASES),--cases $(CASES)) $(if $(SEED),--seed $(SEED)) \
		$(if $(SUBJECT),--subject $(SUBJECT))

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: $(VENV)/.installed-bench
	$(BIN)/python -m benchmarks $(W) $(if $(DEVICE),--device $(DEVICE))

zoo: $(ZOO)/.installed
	$(ZOO)/bin/python -m benchmarks.zoo $(N)

# pip is the last thing that venv writes, so an interrupted creation is tried again.
$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# One stamp per extra. An existing environment is installed into, never rebuilt.
$(VENV)/.installed-%: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/python -m pip install --constraint constraints.txt --editable ".[$*]"
	@touch $@

$(ZOO)/bin/pip:
	$(PYTHON) -m venv $(ZOO)

# An environment of its own, since torchvision needs another PyTorch than constraints.txt names.
$(ZOO)/.installed: pyproject.toml | $(ZOO)/bin/pip
	$(ZOO)/bin/python -m pip install --editable ".[zoo]"
	@touch $@

# `make demo` and `make test` set up .venv by themselves.
PYTHON ?= python3
SCRIPT ?= train_flow.py
TORCH ?= torch
BIN = .venv/bin
PYTEST = $(BIN)/pytest --numprocesses 2 --dist worksteal -q -rs

.PHONY: demo test test-slow test-slurm test-gpu lint

# The stand-in devices need this release, and Linux. For another: make test TORCH=torch
ifeq ($(shell uname),Linux)
test test-slow test-slurm lint: TORCH = torch==2.13.0
endif

demo: .venv/installed
	$(BIN)/python $(SCRIPT)
	@echo "The pictures:" && ls work_dirs/*demo*/preview.png

test: .venv/installed-tests
	$(PYTEST) -m "not slow and not slurm"

test-slow: .venv/installed-tests
	$(PYTEST) -m slow

test-slurm: .venv/installed-tests
	bash tests/devices/standins/with_slurm.sh $(BIN)/pytest -q -rs -m slurm

test-gpu: .venv/installed-tests
	$(BIN)/pytest -q -rs --tb=short --show-capture=no --durations=5 tests/devices/on_cuda/check_gpu.py

lint: .venv/installed-tests
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

.venv/installed: requirements.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10) and "error: needs Python 3.10 or later: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "$(TORCH)" -r requirements.txt
	@$(BIN)/python -c "import cv2" 2> /dev/null || { \
		echo "opencv-python cannot be imported (no libGL?): swapping in the headless build"; \
		$(BIN)/pip uninstall --quiet --yes opencv-python opencv-python-headless && \
		$(BIN)/pip install --quiet opencv-python-headless; }
	@touch $@

.venv/installed-tests: .venv/installed tests/requirements.txt
	$(BIN)/pip install --quiet "$(TORCH)" -r tests/requirements.txt
	@# timm's torchvision would replace torch, or not load beside it. The tests stand in for what timm imports of it.
	$(BIN)/pip install --quiet --no-deps timm==1.0.32
	@touch $@

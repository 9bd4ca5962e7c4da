PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
ONE_THREAD := OMP_NUM_THREADS=1 MKL_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1

.PHONY: test test-newest ports demo lint setup notebooks images

test: $(READY)
	$(ONE_THREAD) $(BIN)/python -m pytest -q -n 2 $(ARGS)

# What a new user gets: the newest release of every dependency, and the package as it is installed, not as it lies here.
test-newest:
	$(PYTHON) -m venv --clear .venv-newest
	.venv-newest/bin/python -m pip install -q '.[dev,triton,transformers]'
	$(ONE_THREAD) .venv-newest/bin/pytest -q -n 2 $(ARGS)

# litgpt pins a huggingface-hub that transformers refuses, and works with a later one.
ports:
	test -x .venv-ports/bin/pip || $(PYTHON) -m venv .venv-ports
	.venv-ports/bin/python -m pip install -q -e '.[transformers]' timm peft lightning jsonargparse
	.venv-ports/bin/python -m pip install -q --no-deps litgpt
	.venv-ports/bin/python benchmarks/real_ports.py $(ARGS)

demo: $(READY)
	$(BIN)/python benchmarks/demo.py

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

notebooks: $(READY)
	$(BIN)/python notebooks/execute.py

images: $(READY)
	$(BIN)/python docs/images/make.py

setup: $(READY)

# torch goes in first and alone, so that no other package's range picks a different build of it.
$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -c constraints.txt torch==2.13.0
	$(BIN)/python -m pip install -q -c constraints.txt -e '.[dev,triton,transformers]'
	touch $@

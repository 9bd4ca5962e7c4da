PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: test demo lint setup notebooks images

test: $(READY)
	OMP_NUM_THREADS=1 MKL_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/python -m pytest -q -n 2 $(ARGS)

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

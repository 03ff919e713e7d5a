# LANE=xla is torch_xla's stack and LANE=latest is TorchTPU's; see requirements/.
LANE ?= xla
BIN = .venv-$(LANE)/bin
JOBS ?= 2
# Tests and benchmarks start many interpreters, and each would compile torch and JAX again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test fuzz lint docs bench

install: .venv-$(LANE)/installed

.venv-%/installed: pyproject.toml setup.py $(wildcard requirements/*.txt csrc/*)
	bash .ci/install $*

demo: .venv-xla/installed
	.venv-xla/bin/python examples/train_transformer.py

test: install
	$(BIN)/python -m pytest -q -n $(JOBS) --dist worksteal $(ARGS)

fuzz: install
	$(BIN)/python tests/fuzz/run.py $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/mypy

docs: install
	$(BIN)/python -m sphinx --quiet --fresh-env --fail-on-warning --conf-dir docs . build/site
	cp build/site/README.html build/site/index.html

bench: install
	$(BIN)/python benchmarks/run.py $(ARGS)

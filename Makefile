PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
LOWEST := .venv-lowest
UV := VIRTUAL_ENV=$(LOWEST) $(LOWEST)/bin/uv
# MinIO and Valkey, for the tests. With `make test SERVERS=` they are not installed, and their tests skip.
SERVERS ?= .servers/bin/minio
CONDA ?= $(firstword $(foreach name,micromamba mamba conda,$(shell command -v $(name))))
PYTEST := pytest --numprocesses 2 --dist worksteal
# The tests that need another framework, then those that lean most on a library's behaviour.
LOWEST_TESTS := $(shell grep -rlE --include='*.py' 'importorskip."(accelerate|lightning|torchrec)"' tests) \
	tests/data tests/export tests/inference tests/metrics tests/released tests/serving \
	tests/api/test_mlflow.py tests/api/test_stored_files.py tests/cli/test_seeing_a_run.py \
	tests/models/test_storage.py tests/test_engine.py tests/test_storage.py tests/test_torch_private.py

# Otherwise every process that a test starts would compile the sources that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: train test test-cluster test-lowest lint docs

train: $(INSTALLED)
	$(BIN)/python scripts/train.py dataset=criteo_small $(ARGS)

test: lint $(SERVERS)
	$(BIN)/$(PYTEST) -m 'not cluster' $(ARGS)

test-cluster: $(INSTALLED) $(SERVERS)
	$(BIN)/pytest --require-packages -m cluster tests/cluster $(ARGS)

test-lowest: $(LOWEST)/installed
	$(LOWEST)/bin/$(PYTEST) --require-packages $(LOWEST_TESTS) $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(INSTALLED)
	$(BIN)/python docs/generate_settings.py

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable '.[dev]'
	touch $@

.servers/bin/minio:
	$(if $(CONDA),,$(error Install micromamba, mamba or conda, or skip the servers' tests with SERVERS=))
	$(CONDA) create --yes --prefix $(CURDIR)/.servers --override-channels --channel conda-forge minio-server valkey-server

# Each declared dependency at its lowest version. TorchRec asks for FBGEMM's CUDA build, and gets the CPU's.
# Ray needs a newer Arrow than we do.
$(LOWEST)/installed: pyproject.toml
	$(PYTHON) -m venv --clear $(LOWEST)
	$(LOWEST)/bin/pip install uv
	$(UV) pip compile pyproject.toml --extra mlflow --extra onnx --extra serve \
		--resolution lowest-direct --no-deps --no-annotate --output-file $(LOWEST)/pins.txt
	printf '%s\n' fbgemm-gpu ray | $(UV) pip install --editable '.[dev]' --group frameworks \
		--constraints $(LOWEST)/pins.txt --excludes -
	touch $@

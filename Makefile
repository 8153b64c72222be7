# Every target sets up what it needs. Only Python 3.11+, make and gcc or clang must be installed.
PYTHON ?= python3
DATA ?= ../shared/data
BIN := .venv/bin
EXTRAS := buckets,dask,dev,pose,tfds
FOLDERS := api conversion core grain_sources pipeline transforms
KERNELS := $(wildcard core/native/*.[ch])
LIBRARY := core/native/libkernels.so

.PHONY: demo test test-floors test-colab lint bench bench-more bench-scale install install-dev constraints clean

demo: install
	$(BIN)/viewgrain demo

test: install-dev
	$(BIN)/python -m pytest -n 2

# The tests at the oldest versions that pyproject.toml allows, and at Colab's (pass PYTHON=python3.13).
test-floors test-colab: test-%: .venv-%/ready
	.venv-$*/bin/pip install -q --no-deps --no-build-isolation -e . --config-settings editable_mode=strict
	.venv-$*/bin/python -m pytest -n 2 $(ARGS)

.venv-floors/ready .venv-colab/ready: .venv-%/ready: pyproject.toml .ci/colab.txt
	$(PYTHON) -m venv .venv-$*
	$(if $(filter colab,$*),cat .ci/colab.txt,grep -oE '"[A-Za-z._0-9-]+>=[0-9a-z.]+' pyproject.toml | sed 's/"//; s/>=/==/') \
	    > .venv-$*/versions.txt
	.venv-$*/bin/pip install -q -c .venv-$*/versions.txt -e '.[$(EXTRAS)]' --config-settings editable_mode=strict
	touch $@

lint: install-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python .ci/import_order.py

# For example: make bench DATA=folder ARGS='--workloads photos --rounds 7'
bench: install-dev
	$(BIN)/python benchmarks/compare.py --data $(DATA) $(ARGS)

bench-more: install-dev
	$(BIN)/python benchmarks/threads.py --data $(DATA)
	$(BIN)/python benchmarks/memory.py $(DATA)/photos
	$(BIN)/python benchmarks/hosts.py
	$(BIN)/python benchmarks/remote.py $(DATA)/photos
	$(BIN)/python benchmarks/objects_conversion.py

bench-scale: install
	$(BIN)/python benchmarks/scale.py

# The strict editable install links each source file, so it is repeated when the list of files changes.
install: .venv/ready
	@find $(FOLDERS) -name '*.py' | sort > .venv/files.new
	@{ test -d build && cmp -s .venv/files.new .venv/files; } || { \
	    $(BIN)/pip install -q -e . --no-deps --no-build-isolation --config-settings editable_mode=strict && \
	    cp .venv/files.new .venv/files; }
	@$(MAKE) --no-print-directory --silent $(LIBRARY)

$(LIBRARY): $(KERNELS) build_kernels.py
	$(BIN)/python build_kernels.py

.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt --upgrade setuptools -e . --config-settings editable_mode=strict
	rm -f .venv/files
	touch $@

install-dev: .venv/ready-dev
	@$(MAKE) --no-print-directory install

.venv/ready-dev: .venv/ready
	$(BIN)/pip install -q -c constraints.txt -e '.[$(EXTRAS)]' --config-settings editable_mode=strict
	rm -f .venv/files
	touch $@

constraints: install-dev
	$(BIN)/pip freeze --all --exclude-editable --exclude pip > constraints.txt

clean:
	rm -rf .venv .venv-* build *.egg-info $(LIBRARY)

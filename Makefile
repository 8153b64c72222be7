# Every target sets up what it needs. Only Python 3.11+ and make must be installed.
PYTHON ?= python3
DATA ?= ../shared/data
BIN := .venv/bin
FOLDERS := api conversion core grain_sources pipeline transforms

.PHONY: demo test lint bench bench-memory bench-scale install install-dev constraints clean

demo: install
	$(BIN)/viewgrain demo

test: install-dev
	$(BIN)/python -m pytest -n 2

lint: install-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python .ci/import_order.py

# For example: make bench DATA=folder ARGS='--workloads photos --rounds 7'
bench: install-dev
	$(BIN)/python benchmarks/compare.py --data $(DATA) $(ARGS)

bench-memory: install-dev
	$(BIN)/python benchmarks/memory.py $(DATA)/photos

bench-scale: install
	$(BIN)/python benchmarks/scale.py

# The strict editable install links each source file, so it is repeated when the list of files changes.
install: .venv/ready
	@find $(FOLDERS) -name '*.py' | sort > .venv/files.new
	@{ test -d build && cmp -s .venv/files.new .venv/files; } || { \
	    $(BIN)/pip install -q -e . --no-deps --no-build-isolation --config-settings editable_mode=strict && \
	    cp .venv/files.new .venv/files; }

.venv/ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt --upgrade setuptools -e . --config-settings editable_mode=strict
	rm -f .venv/files
	touch $@

install-dev: .venv/ready-dev
	@$(MAKE) --no-print-directory install

.venv/ready-dev: .venv/ready
	$(BIN)/pip install -q -c constraints.txt -e '.[buckets,dask,dev,pose,tfds]' --config-settings editable_mode=strict
	rm -f .venv/files
	touch $@

constraints: install-dev
	$(BIN)/pip freeze --all --exclude-editable --exclude pip > constraints.txt

clean:
	rm -rf .venv .venv-peers build *.egg-info

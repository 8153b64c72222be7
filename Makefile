# Every target sets up what it needs. Only Python 3.11+, make and gcc or clang must be installed.
PYTHON ?= python3
DATA ?= ../shared/data
BIN := .venv/bin
EXTRAS := arrow,buckets,dask,dev,pose,tfds
FOLDERS := api conversion core grain_sources meshes pipeline processes transforms
KERNELS := $(wildcard core/native/*.[ch])
LIBRARY := core/native/libkernels.so
KERNEL_SOURCES := $(filter %.c,$(KERNELS))
KERNEL_FLAGS := -std=c11 -ffp-contract=off -Icore/native
WARNINGS := -Werror -Wall -Wextra -Wpedantic -Wconversion -Wshadow -Wvla -Wstrict-prototypes -Wmissing-prototypes
SANITIZERS := -g -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all
FUZZING = -timeout=20 -artifact_prefix=build/native/ $(ARGS)
SECONDS ?= 1200
EACH ?= 60
ARM_CC ?= aarch64-linux-gnu-gcc

.PHONY: demo test test-fast test-floors test-colab test-arm test-avx512 fuzz fuzz-parsers lint bench bench-host bench-more bench-scale install install-dev constraints clean

demo: install
	$(BIN)/viewgrain demo

test: install-dev
	$(BIN)/python -m pytest -n 2

test-fast: install-dev
	$(BIN)/python -m pytest -n 2 -m 'not slow'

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

# The kernels' tests, with aarch64 builds in the sanitized ones' place. Needs qemu-user and gcc-aarch64-linux-gnu.
test-arm: install-dev
	KERNEL_EMULATOR=qemu-aarch64 $(BIN)/python -m pytest tests/core/native $(ARGS)

# The same with the AVX-512 form emulated, under the sanitizers. Needs libsimde-dev and a processor with AVX2.
test-avx512: install-dev
	KERNEL_DRIVER=avx512 $(BIN)/python -m pytest tests/core/native $(ARGS)

# Needs clang and its libFuzzer. To repeat a failure: build/native/fuzz build/native/crash-...
fuzz: install-dev build/native/fuzz build/native/fuzz_rasters
	$(BIN)/python tests/core/native/cases.py build/native/corpus
	build/native/fuzz build/native/corpus/jpeg -max_total_time=$$(($(SECONDS) / 2)) -max_len=4096 $(FUZZING)
	build/native/fuzz_rasters build/native/corpus/rasters -max_total_time=$$(($(SECONDS) / 2)) -max_len=2048 $(FUZZING)

# The Python parsers, for a minute each. For example: make fuzz-parsers EACH=600 ARGS='zip tar'
fuzz-parsers: install-dev
	$(BIN)/pip install -q atheris
	$(BIN)/python tests/fuzz/run.py $(EACH) $(ARGS)

# tests/core/native/harness.py asks for these.
build/native/sanitized: $(patsubst %.c,build/native/%.o,tests/core/native/driver.c $(KERNEL_SOURCES))
	$(CC) $(SANITIZERS) $^ -o $@ -lm

build/native/sanitized_rasters: tests/core/native/fuzz_rasters.c $(KERNEL_SOURCES:%.c=build/native/%.o)
	$(CC) $(KERNEL_FLAGS) -O1 $(SANITIZERS) -DSEEDED $^ -o $@ -lm

build/native/%.o: %.c $(filter %.h,$(KERNELS)) Makefile
	@mkdir -p $(@D)
	$(CC) $(KERNEL_FLAGS) -O1 $(SANITIZERS) -c $< -o $@

build/native/avx512: tests/core/native/emulated_avx512.c \
    $(patsubst %.c,build/native/%.o,tests/core/native/driver.c $(filter-out %/avx512.c,$(KERNEL_SOURCES))) $(KERNELS)
	$(CC) $(KERNEL_FLAGS) -O1 $(SANITIZERS) -fwrapv -Wno-psabi -DEMULATES $< $(filter %.o,$^) -o $@ -lm

build/native/aarch64: tests/core/native/driver.c
build/native/aarch64_rasters: tests/core/native/fuzz_rasters.c
build/native/aarch64 build/native/aarch64_rasters: $(KERNELS) Makefile
	@mkdir -p $(@D)
	$(ARM_CC) $(KERNEL_FLAGS) -O3 -static -DSEEDED $(filter %.c,$^) -o $@ -lm

# Tracing comparisons would slow the pixel loops several times, and the seeds already hold every marker.
build/native/fuzz build/native/fuzz_rasters: build/native/%: tests/core/native/%.c $(KERNELS) Makefile
	@mkdir -p $(@D)
	clang $(KERNEL_FLAGS) -O2 $(SANITIZERS) -fsanitize=fuzzer -fno-sanitize-coverage=trace-cmp -DCHECKS_A_TRAIL=3 \
	    $(filter %.c,$^) -o $@ -lm

lint: install-dev
	$(CC) $(KERNEL_FLAGS) $(WARNINGS) -fsyntax-only $(KERNEL_SOURCES) tests/core/native/*.c
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/python .ci/import_order.py

# For example: make bench DATA=folder ARGS='--workloads photos --rounds 7'
# Only against the release: make bench ARGS='--loaders "viewgrain|release"'
bench: install-dev
	$(BIN)/python benchmarks/compare.py --data $(DATA) $(ARGS)

# How loading scales over this machine's cores, and how long a training step waits for it.
bench-host: install-dev
	$(BIN)/python benchmarks/host.py --data $(DATA) $(ARGS)

bench-more: install-dev
	$(BIN)/python benchmarks/compare.py --data $(DATA) --workloads containers --out bench-results/containers
	$(BIN)/python benchmarks/own_records.py --data $(DATA)
	$(BIN)/python benchmarks/threads.py --data $(DATA)
	$(BIN)/python benchmarks/memory.py $(DATA)/photos
	$(BIN)/python benchmarks/hosts.py
	$(BIN)/python benchmarks/remote.py $(DATA)/photos
	$(BIN)/python benchmarks/objects_conversion.py
	$(BIN)/python benchmarks/precompute.py
	$(BIN)/python benchmarks/checkpoint.py $(DATA)/photos
	$(BIN)/python benchmarks/detr.py $(DATA)/coco

bench-scale: install-dev
	$(BIN)/python benchmarks/scale.py
	$(BIN)/python benchmarks/account.py
	$(BIN)/python benchmarks/many_scenes.py
	$(BIN)/python benchmarks/coco_index.py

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
	$(BIN)/pip freeze --all --exclude-editable --exclude pip --exclude atheris > constraints.txt

clean:
	rm -rf .venv .venv-* build *.egg-info $(LIBRARY)

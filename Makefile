# `make run` and `make test` are all that most people need. docs/testing.md has the rest.

PYTHON ?= python3
export PATH := $(CURDIR)/.tools/bin:$(PATH)

# For builds that never reach a GPU.
QUICK := TRTAR_CUDA_ARCHS=none
NATIVE := $(shell find include cpp tests benches examples -name '*.h' -o -name '*.c' -o -name '*.cpp' -o -name '*.cu')
PYTHON_FOLDERS := python examples benches
SKIPPED := $(CURDIR)/target/skipped.txt

.PHONY: run build wheel test test-python test-long lint format bindings bench gpu-bundle

# Machine code for four architectures is most of a build, and a first run needs only this machine's.
OWN_ARCHS = $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | tr -d . | grep -Ex '[89].|1..' | sort -u | paste -sd,)
run: export TRTAR_CUDA_ARCHS ?= $(or $(OWN_ARCHS),90)
run: build
	target/release/trt-allreduce chain $(ARGS)

build:
	@scripts/setup build
	cargo build --release --locked

wheel:
	@scripts/setup build wheel
	scripts/wheel dist

test: export TRTAR_SKIP_LOG := $(SKIPPED)
test:
	@scripts/setup build test
	@mkdir -p target && : >$(SKIPPED)
	cargo test --release --locked --no-fail-fast
	scripts/test-mpi
	@# `cargo test` refreshes the library only in `deps`. A file's tests share costly fixtures.
	scripts/test-wheel target/release/deps/libtrt_allreduce.so -n auto --dist loadfile
	@echo "$$(wc -l <$(SKIPPED)) skipped:" && sort $(SKIPPED)

test-python: build
	@scripts/setup test
	scripts/test-wheel target/release/libtrt_allreduce.so $(ARGS)

test-long:
	@scripts/setup build test
	cargo test --release --locked --no-fail-fast -- --ignored --test-threads=1 --show-output
	TRTAR_TEST_EFFORT=20 cargo test --release --locked --lib --test collectives -- fuzzed any_sequence
	tests/spin/check long
	TRTAR_TEST_EFFORT=20 scripts/test-wheel target/release/deps/libtrt_allreduce.so python/tests/test_shard_random.py python/tests/test_verify_faults.py

lint:
	@scripts/setup build test lint
	cargo fmt --check
	$(QUICK) cargo clippy --locked --all-targets --all-features -- -D warnings
	$(QUICK) cargo clippy --locked --no-default-features -- -D warnings
	clang-format --dry-run --Werror $(NATIVE)
	scripts/bindings | diff -u src/abi/generated.rs - || { echo 'run `make bindings`'; exit 1; }
	shellcheck scripts/* tests/spin/check tests/loopback-only .ci/run
	ruff check $(PYTHON_FOLDERS) && ruff format --check $(PYTHON_FOLDERS)
	mypy --strict

format:
	@scripts/setup lint
	cargo fmt
	clang-format -i $(NATIVE)
	ruff format $(PYTHON_FOLDERS)

bindings:
	@scripts/setup lint
	scripts/bindings >src/abi/generated.rs

bench: build
	@scripts/setup bench
	scripts/build-peers target/release
	.tools/torch/bin/python benches/codec_inputs.py target/release
	.tools/venv/bin/python benches/side_by_side.py measure target/release target/bench.jsonl
	.tools/venv/bin/python benches/side_by_side.py report target/bench.jsonl
	PYTHONPATH=python TRTAR_LIBRARY=target/release/libtrt_allreduce.so $(PYTHON) benches/python_call.py
	PYTHONPATH=python TRTAR_LIBRARY=target/release/libtrt_allreduce.so $(PYTHON) benches/token_time.py target/decoders

gpu-bundle: build
	scripts/gpu-bundle dist/gpu $(TENSORRT)

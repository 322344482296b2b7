PYTHON ?= python3
BIN := .venv/bin
TORCH := $(shell grep '^torch==' constraints.txt)

.PHONY: quickstart test test-long conformance conformance-d3rlpy benchmark estimates logs gpu-check results

quickstart: .venv/.installed
	$(BIN)/python scripts/train_atari.py --game Breakout --cnt --data builtin
	$(BIN)/python scripts/eval_rollout.py --target-return 2

test: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	@# Many tests start the command anew, and some machines keep Python from saving its bytecode.
	$(BIN)/python -m compileall -q dt_cnt dt_cnt_benchmarks
	$(BIN)/pytest -q -n 2 --dist worksteal -m "not long"

# The slowest tests, which would take `make test` over ten minutes.
test-long: .venv/.installed
	$(BIN)/pytest -q -n 2 --dist worksteal -m long

# dopamine-rl brings TensorFlow and JAX (3.6 GB), so it has an environment of its own.
conformance: conformance-d3rlpy .venv-conformance/.installed
	.venv-conformance/bin/pytest -q tests/conformance/test_dopamine_rl.py

# d3rlpy pins an old Gymnasium, so it too has an environment of its own.
conformance-d3rlpy: .venv/.installed .venv-d3rlpy/.installed
	$(BIN)/pytest -q tests/conformance/test_d3rlpy.py

benchmark: .venv/.installed .venv-d3rlpy/.installed
	$(BIN)/python scripts/benchmark.py

# How well `dt-cnt estimate` ranks policies, beside d3rlpy's FQE. It needs data/hopper.hdf5.
estimates: .venv/.installed .venv-d3rlpy/.installed
	$(BIN)/python -m dt_cnt_benchmarks.estimates --results results/estimates.json

# From logs to the default policy and its estimate, on problems whose true returns are known.
logs: .venv/.installed
	$(BIN)/python -m dt_cnt_benchmarks.logs --results results/logs.json

# The tests that need a GPU, then a table of every CUDA setting.
gpu-check: .venv/.installed
	$(BIN)/pytest -q --gpu tests/test_cuda.py
	$(BIN)/dt-cnt gpu-check

# Writes docs/map from the files in results/.
results: .venv/.installed
	$(BIN)/python scripts/report.py results/map-*.jsonl --out runs/results/map \
		--by data.train_images --by steps
	rm -rf docs/map && mkdir docs/map
	cp runs/results/map/report.md runs/results/map/*.png docs/map

.venv/.installed: WANTED = -c constraints.txt -e '.[dev]'
# TensorFlow needs older versions of some tested libraries, so only torch is pinned.
.venv-conformance/.installed: WANTED = $(TORCH) -e '.[conformance]'
.venv-d3rlpy/.installed: WANTED = $(TORCH) d3rlpy==2.8.1
%/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $*
	$*/bin/pip install -q --no-compile $(WANTED)
	@# pip would compile on one core, the libraries' own tests included. Some files are for other Pythons.
	@$*/bin/python -m compileall -qq -j 0 -x '/tests?/' $*/lib || true
	touch $@

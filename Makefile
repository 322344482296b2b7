PYTHON ?= python3
BIN := .venv/bin
TORCH := $(shell grep '^torch==' constraints.txt)

.PHONY: quickstart test conformance benchmark results

quickstart: .venv/.installed
	$(BIN)/python scripts/train_atari.py --game Breakout --cnt --data builtin
	$(BIN)/python scripts/eval_rollout.py --target-return 400 2

test: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -q -n 2 --dist worksteal

# dopamine-rl brings TensorFlow and JAX (3.6 GB), so it has an environment of its own.
conformance: .venv-conformance/.installed
	.venv-conformance/bin/pytest -q tests/conformance

# d3rlpy pins an old Gymnasium, so it too has an environment of its own.
benchmark: .venv/.installed .venv-d3rlpy/.installed
	$(BIN)/python scripts/benchmark.py

# Rewrites the generated part of docs/results.md from the runs in results/.
results: .venv/.installed
	$(BIN)/python scripts/report.py results --out runs/results
	sed '/^<!-- make results/q' docs/results.md > runs/results/page.md
	(echo; cat runs/results/report.md) >> runs/results/page.md
	cp runs/results/page.md docs/results.md
	cp runs/results/report-*.png docs/

.venv/.installed: WANTED = -c constraints.txt -e '.[dev]'
# TensorFlow needs older versions of some tested libraries, so only torch is pinned.
.venv-conformance/.installed: WANTED = $(TORCH) -e '.[conformance]'
.venv-d3rlpy/.installed: WANTED = $(TORCH) d3rlpy==2.8.1
%/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $*
	$*/bin/pip install -q $(WANTED)
	touch $@

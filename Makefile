PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test types pytest setup

demo: setup
	$(BIN)/python examples/write_demo_tables.py demo
	$(BIN)/tabgrow fit demo/train.csv --target diagnosis -o demo/model.tabgrow
	$(BIN)/tabgrow grow demo/model.tabgrow demo/later.csv -o demo/grown.tabgrow --report demo/growth.html
	$(BIN)/tabgrow predict demo/grown.tabgrow demo/new.csv -o demo/predictions.csv
	@head -n 6 demo/predictions.csv
	@# A month on, one feed is broken, which is status 3. Then the labels come, and a deletion request.
	$(BIN)/tabgrow check demo/grown.tabgrow demo/broken.csv --report demo/check.html || [ $$? = 3 ]
	$(BIN)/tabgrow update demo/grown.tabgrow demo/month.csv --forget demo/gone.csv -o demo/next.tabgrow
	$(BIN)/tabgrow compact demo/next.tabgrow -o demo/small.tabgrow
	$(BIN)/tabgrow predict demo/small.tabgrow demo/new.csv -o demo/compact.csv

test: $(VENV)/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	@# Side by side, as the type checker uses one core.
	$(MAKE) --jobs=2 types pytest

types:
	$(BIN)/mypy

pytest:
	@# Two processes share the cores, so PyTorch's idle threads must sleep instead of spinning.
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -n 2 --dist loadfile

setup: $(VENV)/installed

$(VENV)/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

$(VENV)/dev-installed: $(VENV)/installed
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	@# The tests compare with the makers' TabPFN v1, which cannot be installed beside its successor.
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(VENV)/tabpfn-v1 tabpfn==0.1.11
	touch $@

PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: demo test benchmarks

demo: .venv/installed
	rm -rf demo
	$(BIN)/hclbr demo --folder demo workers=2 device=cpu

test: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder

# make benchmarks DATA=<public datasets> PEER=<CrossCBR checkout> WORK=<scratch folder> [ONLY="epoch small"]
benchmarks: .venv/installed
	$(BIN)/pip install --quiet --constraint constraints.txt implicit
	$(BIN)/python -m benchmarks --data "$(DATA)" --peer "$(PEER)" --work "$(WORK)" $(ONLY)

.venv/installed: pyproject.toml constraints.txt install.sh .python-version
	$(PYTHON) -m venv --clear .venv
	PATH="$(CURDIR)/$(BIN):$$PATH" ./install.sh --quiet --editable ".[dev]"
	touch $@

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# uv does not read pip's settings, so pass on a folder of local wheels if there is one.
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python --compile-bytecode \
	--constraint constraints.txt $(foreach link,$(PIP_FIND_LINKS),--find-links $(link))

.PHONY: demo test test-clusters lint install

demo: $(VENV)/torch.installed
	$(BIN)/remotetune tune

test: lint
	$(BIN)/pytest --numprocesses 2 --dist worksteal

# As root on Debian. Installs sshd, Slurm and Ray, and runs them in network namespaces.
test-clusters: install
	tests/clusters/install.sh $(VENV)/ray
	$(BIN)/python -m tests.clusters.rig tests/clusters/suite.sh $(BIN)/pytest

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(VENV)/dev.installed

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("remotetune needs Python 3.11 or newer. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt uv

$(VENV)/torch.installed: pyproject.toml constraints.txt | $(BIN)/uv
	@echo "Installing remotetune with the torch engine into $(VENV)"
	$(INSTALL) --editable ".[torch]"
	@touch $@

$(VENV)/dev.installed: pyproject.toml constraints.txt | $(BIN)/uv
	@echo "Installing remotetune with both engines and the test tools into $(VENV)"
	$(INSTALL) --editable ".[jax,torch]" --group dev
	@touch $@ $(VENV)/torch.installed

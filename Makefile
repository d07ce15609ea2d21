PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# With COMPILE= each module is compiled when it is first imported, which few of them are.
COMPILE ?= --compile-bytecode
# uv does not read pip's settings, so pass on a folder of local wheels if there is one.
UV := $(BIN)/uv pip install --quiet $(COMPILE) $(foreach link,$(PIP_FIND_LINKS),--find-links $(link))
UV_INSTALL := $(UV) --constraint constraints.txt
INSTALL := $(UV_INSTALL) --python $(BIN)/python
NEWEST := $(VENV)/newest

# The tests start thousands of processes, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: bench bench-gpu bench-peers demo test test-newest test-long test-thorough test-clusters test-gke
.PHONY: lint install install-newest chromium llama-cpp ollama servers

demo: $(VENV)/torch.installed
	$(BIN)/remotetune tune

test: lint
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m 'not long'

# The torch engine with the newest Hugging Face libraries. The tests left out need other extras,
# or are of tools that run in the first environment, or need llama.cpp, or take minutes.
test-newest: install-newest
	$(NEWEST)/bin/pytest --numprocesses 2 --dist worksteal --without-jax tests/recipes \
		--ignore tests/recipes/tracking --ignore tests/recipes/export/test_llama_server.py \
		-k 'not (bucket or triton or two_processes or a_kill_between)'

# The examples, the notebook, the report in Chromium, exports in llama.cpp, and the runs that take
# several processes.
test-long: install chromium llama-cpp $(VENV)/triton
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m long

# Every mesh, twenty kills on each engine, and what else is too slow for CI.
test-thorough: install llama-cpp ollama
	$(BIN)/pytest --numprocesses 2 --thorough --timeout 3600 -m thorough

# As root on Debian, with micromamba. Runs sshd, Slurm, Ray and Kubernetes in network namespaces.
test-clusters: servers
	$(BIN)/python -m tests.clusters.rig tests/clusters/suite.sh $(BIN)/pytest

# On a cluster of your own: make test-gke TARGET=gke://project/zone/cluster [ACCELERATOR=NAME]
test-gke: install
	$(BIN)/pytest --timeout 3600 --gke "$(or $(TARGET),$(error Name the cluster: TARGET=gke://project/zone/cluster))" \
		--gke-accelerator "$(ACCELERATOR)" $(addprefix tests/execution/,test_contract.py test_multi_host.py test_gke_contract.py)

# make bench DATA=FOLDER [ROUNDS=N]; docs/performance.md says what the folder holds.
ROUNDS ?= 3
CHIPS := from remotetune.execution.host.system.hardware import *; print(*{c.kind for c in find_chips()})
bench: bench-peers
	@test -d "$(DATA)" || { echo "Name the folder of data: make bench DATA=FOLDER"; exit 2; }
	$(BIN)/python benchmarks/training.py "$(DATA)" --rounds $(ROUNDS)
	$(BIN)/python benchmarks/grpo.py "$(DATA)"
	$(BIN)/python benchmarks/step.py "$(DATA)"
	$(BIN)/python benchmarks/growth.py "$(DATA)"
	$(BIN)/python benchmarks/starting.py "$(DATA)" --rounds $(ROUNDS)
	$(BIN)/python benchmarks/calls.py
	$(BIN)/python benchmarks/commands.py
	$(BIN)/python benchmarks/transfers.py

# It downloads nothing, and races the peers that are there. `make bench-peers` installs the rest.
bench-gpu: install
	$(BIN)/python benchmarks/gpu.py

bench-peers: install $(VENV)/unsloth
	@case "$$($(BIN)/python -c '$(CHIPS)')" in \
		gpu) $(INSTALL) liger-kernel "jax[cuda13]";; tpu) $(INSTALL) "jax[tpu]";; esac

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(VENV)/dev.installed

# A second environment, as Tunix forbids the newest transformers. It is upgraded on every call.
install-newest: | $(BIN)/uv
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(NEWEST)
	$(UV_INSTALL) --python $(NEWEST) --upgrade --editable ".[torch,gguf]" --group pytest
	cp tests/rare_collections.pth $(NEWEST)/lib/*/site-packages

# Unsloth forbids the TRL that the torch engine needs.
$(VENV)/unsloth: | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $@
	$(UV) --python $@ --editable . unsloth==2026.10.9 || { rm -r $@; exit 1; }

$(VENV)/triton: | $(BIN)/uv
	$(INSTALL) --no-deps --target $@ triton==3.7.1 || { rm -r $@; exit 1; }

chromium:
	@command -v chromium >/dev/null || tests/debian.sh chromium

# The tests look here first, and then on the PATH.
llama-cpp:
	@test -x $(VENV)/llama/bin/llama-server || command -v llama-server >/dev/null || \
		micromamba create --quiet --yes --prefix "$(abspath $(VENV))/llama" \
		--override-channels --channel conda-forge 'llama.cpp=*=cpu*'

# In an environment apart from llama.cpp's.
ollama:
	@test -x $(VENV)/ollama/bin/ollama || micromamba create --quiet --yes \
		--prefix "$(abspath $(VENV))/ollama" --override-channels --channel conda-forge 'ollama=*=cpu*'

servers: install
	tests/clusters/install.sh $(VENV)

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("remotetune needs Python 3.11 or newer. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt uv

$(VENV)/torch.installed: pyproject.toml constraints.txt | $(BIN)/uv
	@echo "Installing remotetune with the torch engine into $(VENV)"
	$(INSTALL) --editable ".[torch]"
	@touch $@

# MLflow brings scikit-learn, which no test needs and transformers would import in every process.
# The demo's transformers brings kernels, beside which the older one cannot be imported.
$(VENV)/dev.installed: pyproject.toml constraints.txt tests/constraints.txt tests/rare_collections.pth | $(BIN)/uv
	@echo "Installing remotetune with both engines, Kinetic, the trackers and the test tools into $(VENV)"
	$(INSTALL) --editable ".[jax,torch,gguf,gke,gcs,s3,wandb,mlflow,tensorboard]" --group dev \
		--constraint tests/constraints.txt
	$(BIN)/uv pip uninstall --quiet --python $(BIN)/python scikit-learn skops kernels
	cp tests/rare_collections.pth $(VENV)/lib/*/site-packages
	@touch $@ $(VENV)/torch.installed

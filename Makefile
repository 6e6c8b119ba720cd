PYTHON ?= python3
BIN := .venv/bin
WORKERS ?= 6
# Jobs run as ordinary users, so neither the workflow managers nor their Python can be in a private home.
WORKFLOW_TOOLS ?= /var/tmp/slurmfit-workflows
WORKFLOW_PYTHON ?= /usr/bin/python3

.PHONY: install demo test slurm workflows check deb rpm

install: .venv/installed

.venv/installed: pyproject.toml requirements.lock
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --requirement requirements.lock
	$(BIN)/pip install --quiet --no-deps --config-settings editable_mode=compat --editable .
	touch $@

demo: install
	$(BIN)/slurmfit demo --html demo.html

# The Slurm tests mostly wait for real jobs, so more workers than cores pays.
# Compiling first spares each of their commands that work, where PYTHONDONTWRITEBYTECODE is set.
test: install
	$(BIN)/python -m compileall -q feature_store trainer job_submit
	$(BIN)/pytest --numprocesses $(WORKERS) --dist loadgroup --no-loadscope-reorder $(TESTS)

# Unpacks the newer releases of Slurm that the tests run on, beside Debian 12's own 22.05, and a guest kernel.
slurm: workflows
	bash tests/support/get-slurm.sh 24.11
	bash tests/support/get-slurm.sh 26.05
	bash tests/support/get-kernel.sh

# Installs Snakemake and dask-jobqueue for the tests, unless these versions are there already.
workflows:
	cmp -s tests/support/workflows.lock $(WORKFLOW_TOOLS)/workflows.lock || { umask 022 && \
	$(WORKFLOW_PYTHON) -m venv $(WORKFLOW_TOOLS) && \
	$(WORKFLOW_TOOLS)/bin/pip install --quiet --no-deps --requirement tests/support/workflows.lock && \
	cp tests/support/workflows.lock $(WORKFLOW_TOOLS); }

check: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	luacheck --no-color job_submit/hook tests/support
	$(BIN)/mypy
	$(BIN)/lint-imports

deb rpm: install
	deploy/packaging/build.sh dist $@

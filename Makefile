BIN := .venv/bin
READY := .venv/.installed
PYTEST := $(BIN)/pytest --dist loadgroup --no-loadscope-reorder --durations 10
# More than there are cores, since the tests on clusters spend much of their time waiting.
WORKERS := 4

.PHONY: demo test test-clusters test-all test-frameworks lint bench bench-all faults keys constraints

demo: $(READY)
	$(BIN)/trainflow run digits

test: $(READY)
	$(PYTEST) --numprocesses 3 -m "not cluster and not services and not frameworks and not soak"

# As root on Debian: real Slurm, sshd, MPI, Kubernetes, S3, PostgreSQL and a browser. A skipped test fails.
test-clusters: $(READY)
	tests/beds/with-beds.sh $(PYTEST) --numprocesses $(WORKERS) --no-skips -m "(cluster or services) and not frameworks and not soak"

# Both of the above in one go, which is sooner: the local tests use the cores while the others wait. CI runs this.
test-all: $(READY)
	tests/beds/with-beds.sh $(PYTEST) --numprocesses $(WORKERS) --no-skips -m "not frameworks and not soak"

# Real training frameworks, killed while they save, in an environment of their own: several GB.
test-frameworks: $(READY) .tools/frameworks/.installed
	tests/beds/with-beds.sh $(BIN)/pytest --no-skips -m frameworks

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Transfers and Airflow. PARTS names other parts of benchmarks/, some of whose peers come with the frameworks.
bench: $(READY) $(if $(PARTS),.tools/frameworks/.installed)
	tests/beds/with-beds.sh $(BIN)/python -m benchmarks $(PARTS)

# Every part, which takes hours.
bench-all:
	$(MAKE) bench PARTS=all

# The long fault campaign, shorter ones under Airflow, on a caching file system and with moves, and the slow tests.
faults: $(READY)
	tests/beds/with-beds.sh $(BIN)/python -m benchmarks.faults
	tests/beds/with-beds.sh $(BIN)/python -m benchmarks.faults --faults 27 --seed 2 --airflow
	tests/beds/with-beds.sh $(BIN)/python -m benchmarks.faults --faults 19 --cache 60
	tests/beds/with-beds.sh $(BIN)/python -m benchmarks.faults --faults 18 --moves
	WITH_INTEL_MPI=1 tests/beds/with-beds.sh $(PYTEST) --numprocesses $(WORKERS) --no-skips -m soak

keys: $(READY)
	$(BIN)/python docs/write_keys.py

constraints:
	$(BIN)/pip freeze --exclude-editable | sed 's/+cpu$$//' > constraints.txt

# Compiled on all cores, where pip uses one. Like pip, it passes over files that are meant for another Python.
$(READY): pyproject.toml constraints.txt
	python3 -m venv .venv
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable ".[examples,dev]"
	$(BIN)/python -m compileall -qq -j 0 -x /tests/ operators .venv/lib || true
	touch $@

.tools/frameworks/.installed: tests/frameworks/requirements.txt
	python3 -m venv .tools/frameworks
	.tools/frameworks/bin/pip install --quiet --requirement $<
	touch $@

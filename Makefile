# Every target makes its own virtual environment, installs what it needs and builds.

PYTHON ?= python3
VENV ?= .venv
# sample, brief or full: see docs/checks.md.
DEPTH ?= brief
# More processes than a small machine has cores, since many tests mostly wait.
PYTEST_FLAGS ?= -q -n 4 --dist worksteal
MATRIX ?= 3.10 3.14

export SPACECODEC_DEPTH := $(DEPTH)
export CYTHON_CACHE_DIR ?= $(CURDIR)/build/cython-cache
ifeq ($(origin CC),default)
export CC := $(strip $(shell command -v ccache) cc)
endif
# Bytecode halves the time of the tests, which start thousands of interpreters.
unexport PYTHONDONTWRITEBYTECODE

BIN := $(abspath $(VENV))/bin
PIP := $(BIN)/python -m pip install --quiet
PYTEST := $(BIN)/python -m pytest
BENCH := $(PYTEST) benchmarks -q -p no:xdist
# What `bench-compare` holds the checkout against: the commit BASE, or else the build that `bench` last timed.
SAVED = .benchmarks/$(if $(BASE),base,saved)
needs = $(addprefix $(VENV)/.has-,$(1))

# What the targets other than `test` run. The sanitizers' tests are those about values, and not about processes.
ifeq ($(DEPTH),sample)
TESTS ?= tests/codec tests/os tests/test_threads.py tests/vector/test_contract.py::TestOurs \
	tests/vector/test_contract.py::TestOursInThreads tests/vector/test_threads.py tests/vector/test_state_machine.py \
	tests/aio tests/shards/test_failures.py \
	tests/replay/test_filling.py tests/replay/test_saving.py tests/wrappers/test_vector_oracles.py \
	-k "not more_workers_than_windows"
VALUE_TESTS ?= tests/codec tests/replay tests/vector/test_results.py tests/wrappers/test_vector_oracles.py
FRAMEWORK_TESTS ?= -k 'not example'
RAY_TESTS ?= -k 'trajectories or dead_worker or options_reach or holds_up_no_other or node_is_removed or documented'
SAMPLE_BUILD = SPACECODEC_UNOPTIMIZED=1
else
VALUE_TESTS ?= tests/codec tests/engine tests/replay tests/wrappers tests/agents \
	$(patsubst %,tests/vector/test_%.py,columns guard infos restarts results spaces)
endif

# $(call variant,PYTHON,SETTINGS) compiles a copy of the checkout in build/TARGET. The C files come last, which makes
# them the newest, so Cython does not run again.
SOURCES = setup.py pyproject.toml README.md spacecodec tests docs examples benchmarks build/cython
variant = rm -rf build/$@ && mkdir build/$@ && tar -cf - --exclude='*.so' --exclude=__pycache__ $(SOURCES) | tar -xmf - -C build/$@ \
	&& cd build/$@ && $(SAMPLE_BUILD) $(2) $(1) setup.py --quiet build_ext --inplace
# The Python of the environment that ends in this suffix.
python_of = $(abspath $(VENV))-$(1)/bin/python

.PHONY: demo test test-all build lint test-frameworks test-ray test-trainers test-portable test-windows \
	test-free-threaded test-oldest test-package check-release sanitize matrix soak bench bench-compare bench-check \
	peers replay-peers chart clean

demo: build
	$(BIN)/python examples/demo.py

test: build $(call needs,test)
	$(PYTEST) $(PYTEST_FLAGS)

# The frameworks come late, as they may hold other packages of the environment back.
test-all:
	$(MAKE) --keep-going DEPTH=full test test-portable test-oldest matrix test-free-threaded sanitize test-windows \
		test-package check-release lint test-frameworks test-ray bench-check test-trainers soak

build: $(call needs,build)
	$(BIN)/python setup.py --quiet build_ext --inplace

lint: build $(call needs,lint test frameworks ray)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	PATH="$(BIN):$$PATH" cython-lint $$(find spacecodec tests -name '*.pyx' -o -name '*.pxd')
	$(BIN)/mypy
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32
	$(BIN)/python -m tests.manual build/manual
	MYPYPATH=build $(BIN)/mypy -p manual -p examples -m scripts.typed_usage
	$(BIN)/python -m mypy.stubtest --mypy-config-file pyproject.toml --allowlist scripts/stubtest-allowlist.txt spacecodec

# These tests hardly ever wait.
test-frameworks test-windows sanitize: PYTEST_FLAGS = -q -n 2

test-frameworks: build $(call needs,test frameworks)
	$(PYTEST) $(PYTEST_FLAGS) tests/frameworks $(FRAMEWORK_TESTS)

test-ray: build $(call needs,test frameworks ray)
	scripts/with-local-ray $(PYTEST) -q tests/cluster $(RAY_TESTS)

# RL Zoo pins an older Gymnasium, so these get an environment of their own.
test-trainers: build
	$(MAKE) VENV=$(VENV)-trainers $(VENV)-trainers/.has-build $(VENV)-trainers/.has-trainers
	scripts/with-local-ray $(call python_of,trainers) -m pytest -q tests/trainers

test-portable: build $(call needs,test)
	$(call variant,$(BIN)/python,SPACECODEC_PORTABLE=1)
	cd build/$@ && $(PYTEST) $(PYTEST_FLAGS) $(TESTS)

test-windows: build
	scripts/build-for-windows $(BIN)/python
	cd build/windows/drive_c/work && $(CURDIR)/scripts/with-wine python -m pytest $(PYTEST_FLAGS) $(TESTS)

matrix: $(addprefix test-python-,$(MATRIX))

test-free-threaded: test-python-3.14t

test-python-%: build
	python=$$(scripts/find-python $*) && $(MAKE) PYTHON=$$python VENV=$(VENV)-$* \
		$(addprefix $(VENV)-$*/.has-,build $(if $(filter %t,$*),test-anywhere,test))
	$(call variant,$(call python_of,$*))
	cd build/$@ && $(if $(filter %t,$*),PYTHON_GIL=0) $(call python_of,$*) -m pytest $(PYTEST_FLAGS) $(TESTS)

sanitize: build $(call needs,test)
	$(call variant,$(BIN)/python,SPACECODEC_SANITIZE=1)
	cd build/$@ && LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) $$($(CC) -print-file-name=libstdc++.so)" \
		PYTHONMALLOC=malloc ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
		$(PYTEST) $(PYTEST_FLAGS) --capture=sys $(VALUE_TESTS) -k 'not a_real_environment and not knights'

# The checkout's own build, made against NumPy 2, with the oldest dependencies that we support.
test-oldest: build
	$(MAKE) VENV=$(VENV)-oldest $(VENV)-oldest/.has-oldest
	$(call python_of,oldest) -m pytest $(PYTEST_FLAGS) $(TESTS)

test-package: build
	scripts/test-package $(BIN)/python

check-release: $(call needs,release)
	scripts/check-release $(BIN)/python

soak: build $(call needs,test)
	$(BIN)/python -m tests.soak

bench: build $(call needs,test)
	rm -rf .benchmarks/saved && mkdir -p .benchmarks/saved && cp -R spacecodec .benchmarks/saved
	$(BENCH) --benchmark-only --benchmark-columns=median,iqr --benchmark-json=.benchmarks/saved.json -k '$(CASES)'

bench-compare: build $(call needs,test)
ifdef BASE
	git rev-parse --verify '$(BASE)^{commit}'
	rm -rf $(SAVED) && mkdir -p $(SAVED) && git archive '$(BASE)' | tar -xf - -C $(SAVED)
	cd $(SAVED) && $(BIN)/python setup.py --quiet build_ext --inplace && rm -r benchmarks tests
endif
	$(BIN)/python -m benchmarks.compare $(SAVED) -k '$(CASES)'

bench-check: build $(call needs,test frameworks)
	$(BENCH) -p tests.conftest --benchmark-disable

peers: build $(call needs,test frameworks) .venv-envpool/.done .venv-pufferlib/.done .venv-torchrl/.done
	$(BIN)/python -m benchmarks.peers --save

# TorchRL's priorities need the very release of torch that it was compiled for, so these have an environment of their own.
replay-peers: build
	$(MAKE) VENV=$(VENV)-replay $(VENV)-replay/.has-replay-peers
	$(call python_of,replay) -m benchmarks.replay_peers

.venv-envpool/.done:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet torch==2.13.0 envpool
	touch $@

.venv-torchrl/.done:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet torch==2.13.0 torchrl 'gymnasium[mujoco]' ale-py minigrid
	touch $@

# PufferLib pins a Gymnasium that lacks these environments, so it goes in without its pins. Its build imports torch,
# and downloads game engines unless NO_OCEAN is set; it then uses a name that it has not defined, which we supply.
.venv-pufferlib/.done:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet setuptools wheel Cython torch==2.13.0 psutil gym 'gymnasium[mujoco]' ale-py minigrid
	echo 'import builtins; builtins.c_extension_paths = []' > "$$(echo $(@D)/lib/*/site-packages)/no_ocean.pth"
	NO_OCEAN=1 NO_TRAIN=1 $(@D)/bin/pip install --quiet --no-deps --no-build-isolation pufferlib==3.0.0
	touch $@

chart: $(call needs,chart)
	$(BIN)/python -m benchmarks.chart

clean:
	rm -rf build dist *.egg-info
	find spacecodec -name '*.so' -delete

# The .pth file makes the checkout importable, as an editable install would, without compiling it a second time.
$(VENV)/.created:
	$(PYTHON) -m venv $(VENV)
	$(PIP) --upgrade 'pip>=25.1'
	pwd > "$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')/spacecodec.pth"
	touch $@

$(VENV)/.has-%: pyproject.toml $(VENV)/.created
	$(PIP) --group $*
	touch $@

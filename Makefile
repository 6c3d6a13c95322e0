# Every target sets up what it needs, in .venv.

PYTHON ?= python3
TORCH ?= 2.13.0
VENV ?= .venv
# PyPI's torchvision loads only beside a CUDA build of the torch that it was made for.
TORCHVISION ?= 0.29.1
TORCHVISION_TORCH ?= 2.14.1

BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
INSTALLED := $(VENV)/installed-torch-$(TORCH)
CONFORMANCE = $(BIN)/python -m torch_mydev conformance --baseline tests/known_failures.json $(ARGS)
CXX_FILES = $(shell find csrc tests benchmarks -name '*.h' -o -name '*.c' -o -name '*.cpp')

.PHONY: demo environment build clean lint format conformance conformance-quick conformance-power
.PHONY: test test-long test-torch test-page test-install test-soak test-port
.PHONY: test-opencl test-opencl-full test-fork test-fork-full
.PHONY: test-tsan test-asan test-quantizers test-inductor test-models test-torchvision test-torchvision-here
.PHONY: bench bench-toolkit bench-sweep bench-footprint bench-distributed bench-sanitizer
.PHONY: bench-as-cuda bench-ops bench-fit bench-finetune

demo: build
	$(BIN)/python -m torch_mydev demo

# Two processes that share cores must not spin while they wait.
test: build $(INSTALLED)-test
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist loadgroup $(ARGS)

# The suite's longest cases.
test-long: build $(INSTALLED)-test
	OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -m slow -n 2 tests/test_examples.py \
	    tests/driver/test_loader.py tests/porting/test_check_driver.py tests/toolkit/test_op_stack.py \
	    tests/fit/test_command.py tests/fit/test_dry_run.py tests/toolkit/test_transformers.py $(ARGS)

# The reports' pages, in a browser. It needs chromium and chromedriver.
test-page: build $(INSTALLED)-test
	$(BIN)/python -m pytest -m slow tests/conformance/test_page.py tests/fit/test_page.py $(ARGS)

# The OpenCL driver. It needs OpenCL, such as Debian's pocl-opencl-icd with ocl-icd-libopencl1.
test-opencl: build $(INSTALLED)-test
	$(BIN)/python -m pytest -m slow tests/driver/test_opencl.py -k "not full" $(ARGS)

# Its long checks too. They need Debian's oclgrind.
test-opencl-full: build $(INSTALLED)-test
	$(BIN)/python -m pytest -m slow tests/driver/test_opencl.py $(ARGS)

# The porting guide's steps, from a wheel.
test-port: build $(INSTALLED)-test
	$(BIN)/python -m pytest -m slow tests/porting/test_guide.py $(ARGS)

# The steps of docs/forking.md. They compile a new project from cold, unoptimised.
test-fork: build $(INSTALLED)-test
	PORT_CXXFLAGS=-O0 $(BIN)/python -m pytest -m slow tests/porting/test_forking.py -k "not own_tests" $(ARGS)

# Those with the usual flags, and then the new project's own tests.
test-fork-full: build $(INSTALLED)-test
	$(BIN)/python -m pytest -m slow tests/porting/test_forking.py $(ARGS)

# torch's op database through Inductor.
test-inductor: build $(INSTALLED)-test
	$(BIN)/python -m pytest -m slow -n auto tests/compile/test_op_sweep.py $(ARGS)

# Six pretrained models against the CPU. It downloads 1.4 GB once.
test-models: build $(INSTALLED)-test
	$(BIN)/python -m pytest -m slow -s tests/libraries/test_models.py $(ARGS)

# bitsandbytes and torchao under --as-cuda. Other libraries act otherwise where these are installed.
test-quantizers: build $(INSTALLED)-test
	$(PIP) --no-deps --upgrade --target build/quantizers bitsandbytes torchao
	PYTHONPATH=build/quantizers $(BIN)/python -m pytest --mydev-as-cuda tests/as_cuda/quantizers.py $(ARGS)

# torchvision's ops, in the environment that `make test-torch` has for that torch.
test-torchvision:
	$(MAKE) VENV=$(VENV)-$(TORCHVISION_TORCH) TORCH=$(TORCHVISION_TORCH) test-torchvision-here

test-torchvision-here: build $(INSTALLED)-test
	$(PIP) torch==$(TORCH) torchvision==$(TORCHVISION)
	$(BIN)/python -m pytest -m slow tests/libraries/test_torchvision.py $(ARGS)

# The suite and quick conformance on another release, as in `make test-torch TORCH=2.14.1`.
test-torch:
	$(MAKE) VENV=$(VENV)-$(TORCH) test conformance-quick

conformance-quick: build $(INSTALLED)-conformance
	$(CONFORMANCE) --quick

conformance: build $(INSTALLED)-conformance
	$(CONFORMANCE) --json build/conformance.json --html build/conformance.html

# How many planted bugs each mode finds. It needs 9 GiB.
conformance-power: build $(INSTALLED)-conformance
	$(BIN)/python benchmarks/conformance_power.py --huge $(ARGS)

# Each way to install the package.
test-install: build $(INSTALLED)-test
	$(BIN)/python -m pytest -m slow tests/package/test_install.py $(ARGS)

test-soak: build $(INSTALLED)-test
	$(BIN)/python -m pytest -m slow -s tests/runtime/test_soak.py $(ARGS)

# The host driver's queues, without torch.
test-tsan:
	mkdir -p build
	$(CXX) -std=c++20 -O1 -g -fsanitize=thread -Wall -Wextra -Wno-psabi -fno-strict-aliasing \
	    $(MYDEV_CXXFLAGS) -Icsrc -DMYDEV_ISA=portable tests/driver/stress.cpp \
	    csrc/drivers/host/*.cpp csrc/drivers/host/kernels/cross_entropy.cpp -o build/stress
	TSAN_OPTIONS=halt_on_error=1 setarch -R build/stress

# A build of its own. Python is not instrumented, so the sanitizer's runtime is preloaded, and C++'s
# with it for exceptions to work. Python leaks at exit by design, and a test makes a fault on purpose.
test-asan: export MYDEV_CXXFLAGS += -fsanitize=address -O1 -g1 -Wno-maybe-uninitialized
test-asan: $(INSTALLED)-test
	MYDEV_ACTIVATE=0 $(BIN)/python -c "from torch_mydev._backend import build; build.everything()"
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	    ASAN_OPTIONS=detect_leaks=0:handle_segv=0:allocator_may_return_null=1 setarch -R \
	    $(BIN)/python -m pytest --capture=sys tests/runtime tests/bridge tests/ops tests/autograd \
	    $(foreach name,attention batch_norm convolution foreach matmul recurrent,tests/driver/test_$(name).py) $(ARGS)

lint: $(INSTALLED)-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	@echo clang-format --dry-run --Werror
	@$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

format: $(INSTALLED)-lint
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format --quiet .
	@$(BIN)/clang-format -i $(CXX_FILES)

# It needs tcmalloc, such as Debian's libtcmalloc-minimal4, and redraws the chart in docs/.
bench: build $(INSTALLED)-bench
	$(BIN)/python benchmarks/models.py $(ARGS)

bench-ops: build $(INSTALLED)-bench
	$(BIN)/python benchmarks/ops.py $(ARGS)

bench-sanitizer: build
	$(BIN)/python benchmarks/sanitizer.py

bench-as-cuda: build
	$(BIN)/python benchmarks/as_cuda.py

# The Qwen figures were taken with this transformers, whose linear attention keeps more than today's.
bench-fit: build $(INSTALLED)-test
	$(PIP) --upgrade --target build/fit transformers==5.12.1 'kernels<0.13'
	PYTHONPATH=build/fit $(BIN)/python benchmarks/gpu_memory/compare.py $(ARGS)
	$(BIN)/python benchmarks/fit.py

bench-sweep: build
	$(BIN)/python benchmarks/cross_entropy_sweep.py

bench-footprint: build $(INSTALLED)-bench
	$(BIN)/python benchmarks/footprint.py

bench-distributed: build
	GLOO_SOCKET_IFNAME=lo $(BIN)/torchrun --nproc-per-node 2 --master-addr 127.0.0.1 benchmarks/all_reduce.py

# It downloads 700 MB once.
bench-finetune: build $(INSTALLED)-bench
	$(BIN)/python benchmarks/finetune.py $(ARGS)

# It also redraws the plots in docs/.
bench-toolkit: build $(INSTALLED)-bench
	$(BIN)/python benchmarks/toolkit.py $(ARGS)

# What has changed, with all the drivers. An import compiles only the one that it uses.
build: $(INSTALLED)
	MYDEV_ACTIVATE=0 $(BIN)/python -c "from torch_mydev._backend import build; build.everything()"

environment: $(INSTALLED)-lint $(INSTALLED)-test

clean:
	rm -rf build dist *.egg-info

$(INSTALLED): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(PIP) torch==$(TORCH)
	$(PIP) --editable '.[demo]'
	rm -f $(VENV)/installed-*
	touch $@

$(INSTALLED)-%: $(INSTALLED)
	$(PIP) --editable '.[$*]'
	touch $@

# Every target does its own set-up, in $(VENV).
PYTHON ?= python3
VENV ?= .venv
# The torch to install, e.g. TORCH=torch==2.13.0. By default, $(PYTHON)'s own is used if it suits.
TORCH ?= torch>=2.11
# What the tests install where torch brings no cuDNN, to build and check the cuDNN helper.
CUDNN ?= nvidia-cudnn-cu13==9.19.0.56
# A wheel for the tests to install and run on, in place of the checkout's own package.
WHEEL ?=
# The folder of llama.cpp's programs, for `make llama-cpp`.
LLAMA_CPP ?= $(VENV)/llama.cpp/bin
# Passed on to pytest, the demo or the benchmark.
export ARGS ?=

export PATH := $(abspath $(VENV))/bin:$(PATH)
RUN := $(abspath $(VENV))/bin/python
INSTALL := $(RUN) -m pip install --quiet
NATIVE_SOURCES := $(shell find csrc -type f) $(wildcard tests/*/*.cpp)

.PHONY: build dist env demo quick test pytest sweep census vllm llm-compressor llama-cpp lint format bench clean

build: $(VENV)/.build
	$(RUN) setup.py --quiet build_ext --inplace

# The wheel is built from the sdist, which shows that the sdist is complete.
dist: $(VENV)/.cudnn
	rm -rf dist
	$(RUN) -m build --no-isolation

demo: build
	$(RUN) -m torch_ops demo $(ARGS)

# What the tests need.
env: $(VENV)/.cudnn $(VENV)/.test

test: lint pytest

# The linters and a fixed sample of the tests, which tests/conftest.py picks.
quick: lint
	$(MAKE) --no-print-directory pytest ARGS='--quick -q -n 2 '"$$ARGS"

# One folder of tests, as in `make test-norm`.
test-%:
	$(MAKE) --no-print-directory pytest ARGS='tests/$* '"$$ARGS"

ifeq ($(WHEEL),)
pytest: env build
	$(RUN) -m pytest $(ARGS)
else
pytest: env
	$(INSTALL) --force-reinstall --no-deps $(WHEEL)
	rm -rf build/suite && mkdir -p build/suite
	cp -r LICENSE README.md CHANGELOG.md CONTRIBUTING.md pyproject.toml setup.py benchmarks csrc docs tests build/suite
	cd build/suite && $(RUN) -m pytest $(ARGS)
endif

lint: $(VENV)/.lint
	ruff check .
	ruff format --check .
	mypy
	@clang-format --dry-run --Werror $(NATIVE_SOURCES) && echo "clang-format: clean"

format: $(VENV)/.lint
	ruff check --fix-only .
	ruff format .
	@clang-format -i $(NATIVE_SOURCES)

# Loads exports with vLLM's own loader, on the CPU.
vllm: .venv-vllm/.installed
	TORCH_OPS_TEST_VLLM=$(abspath .venv-vllm) $(MAKE) --no-print-directory pytest \
	  ARGS='tests/readers/test_vllm.py '"$$ARGS"

# Loads checkpoints that the real llm-compressor writes, on the CPU.
llm-compressor: .venv-llm-compressor/.installed
	TORCH_OPS_TEST_LLM_COMPRESSOR=$(abspath .venv-llm-compressor) \
	  $(MAKE) --no-print-directory pytest ARGS='tests/readers/test_llm_compressor.py '"$$ARGS"

# These tools pin other versions of our libraries, so each gets a folder that only it imports from.
.venv-%/.installed: requirements/%.txt | $(VENV)/.build
	rm -rf $(@D)
	$(INSTALL) --no-deps --no-compile --target $(@D) -r $<
	@touch $@

# Takes every architecture of transformers through QAT and back, which takes about half an hour.
sweep: env build
	PYTHONPATH=.:tests HF_HUB_OFFLINE=1 TQDM_DISABLE=1 $(RUN) tests/support/architectures.py $(ARGS)

# Checks `accelerate` on every architecture of transformers, and counts the classes that it fuses.
census: env build
	PYTHONPATH=.:tests HF_HUB_OFFLINE=1 TQDM_DISABLE=1 $(RUN) tests/support/pattern_census.py $(ARGS)

# Has llama.cpp load what `export_gguf` writes. Unless LLAMA_CPP is set, this needs micromamba.
llama-cpp: $(LLAMA_CPP)/llama-perplexity
	TORCH_OPS_TEST_LLAMA_CPP=$(abspath $(LLAMA_CPP)) \
	  $(MAKE) --no-print-directory pytest ARGS='tests/readers/test_llama_cpp.py '"$$ARGS"

$(VENV)/llama.cpp/bin/llama-perplexity: | $(VENV)/.build
	micromamba create --yes --quiet --prefix $(abspath $(VENV))/llama.cpp \
	  --override-channels --channel conda-forge 'llama.cpp=9222=cpu*'

bench: build
	$(RUN) -m benchmarks $(ARGS)

clean:
	rm -rf build dist torch_ops/*.so torch_ops/_eager *.egg-info

# Where $(PYTHON) already has torch, the environment borrows its packages, which saves a download of
# gigabytes. An environment for a chosen TORCH borrows nothing, since they may need another torch.
$(VENV)/.build:
	$(PYTHON) -m venv $(VENV)
ifeq ($(origin TORCH),file)
	@borrowed=$$($(PYTHON) -c 'import torch; print(torch.__path__[0] + "/..")' 2>/dev/null); \
	  site=$$($(RUN) -c 'import sysconfig; print(sysconfig.get_path("purelib"))'); \
	  echo "$$borrowed" > "$$site/borrowed.pth"
endif
	@echo "Installing torch and the build tools into $(VENV)"
	$(INSTALL) '$(TORCH)' 'setuptools>=77' build ninja numpy
	@touch $@

$(VENV)/.cudnn: $(VENV)/.build
	$(RUN) -c 'import torch; exit(not torch.backends.cudnn.is_available())' || $(INSTALL) --no-deps '$(CUDNN)'
	@touch $@

# Torch is held at its version, or the newest torchvision would replace it.
$(VENV)/.%: requirements/%.txt $(VENV)/.build
	$(INSTALL) -r $< "torch==$$($(RUN) -c 'import importlib.metadata as m; print(m.version("torch"))')"
	@touch $@

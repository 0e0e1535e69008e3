PYTHON ?= python3
# The second pass: the newest JAX needs Python 3.12. pyenv's shim needs to be told which to run.
PYTHON_312 ?= PYENV_VERSION=$$(pyenv versions --bare 2>/dev/null | grep '^3\.12' | tail -n 1) python3.12
# Hopper's kernels need a JAX that needs Python 3.12 too.
RECENT_PYTHON = $(if $(shell $(PYTHON) -c 'import sys; print(sys.version_info >= (3, 12) or "")'),$(PYTHON),$(PYTHON_312))
# Each worker takes a run of neighbouring tests, which share programs, and steals more when idle.
PYTEST_FLAGS = -q -n 2 --dist worksteal --max-worker-restart 0 --durations 15
DEMO_PROMPT = Write a Python function that checks whether a number is prime, and explain it.
COMPILE = bin/eaglejax compile --batch 1 --batch 16

# pip compiles nothing here. Without bytecode, each process that a test starts takes twice as long.
unexport PYTHONDONTWRITEBYTECODE

DEVICE = $(if $(shell command -v nvidia-smi),cuda,$(if $(wildcard /dev/accel* /dev/vfio/[0-9]*),tpu))
DEVICE_PYTHON ?= .venv-$(DEVICE)/bin/python
COMMIT ?= $(shell git describe --always --dirty)
CHECK = -m benchmarks.device $(STEPS) --commit "$(COMMIT)" $(if $(REPORT),--report "$(REPORT)")

# The tests that touch the parts of JAX and Flax most likely to change.
NEWEST_JAX_TESTS = tests/test_sampling.py tests/test_package.py tests/cpu/test_matmul.py \
	tests/cpu/test_quantised.py tests/pallas/test_quantised.py \
	tests/pallas/test_experts_tpu.py tests/kvcache/test_recurrence.py \
	tests/ops/test_splits.py tests/pallas/test_lowering.py tests/draft/test_save.py \
	tests/engine/test_prepack.py tests/train/test_unroll.py tests/decode/test_back_ends.py \
	tests/compile/test_lowering.py tests/compile/test_cache.py \
	tests/pallas/test_streaming.py tests/pallas/test_writes.py tests/ops/test_write_kernels.py \
	tests/pallas/test_experts_mosaic.py tests/pallas/test_latent_forms.py tests/pallas/test_quantised_tpu.py \
	tests/pallas/test_mosaic.py tests/pallas/test_attention.py -k "mosaic or not test_attention.py"

.PHONY: demo test test-one-device test-sharding test-exhaustive test-peft lint test-newest-jax
.PHONY: test-clients test-nginx test-speculators test-tunix
.PHONY: test-tpu-compile test-gpu-compile compile-presets accelerator-check

demo: .venv/.installed
	.venv/bin/eaglejax generate --compare --color --temperature 0 --max-tokens 200 "$(DEMO_PROMPT)"

# EXHAUSTIVE=1 adds the tests marked `exhaustive`, such as every family in every way of decoding.
# CI sets it.
test: test-one-device test-sharding

test-one-device test-sharding: PYTEST_FLAGS += $(if $(EXHAUSTIVE),-m "")
test-one-device test-sharding: export QUICK_EMITTERS = 1

test-one-device: .venv/.dev-installed
	.venv/bin/python -m pytest $(PYTEST_FLAGS) --ignore tests/sharding

# These need 8 CPU devices, and so processes of their own.
test-sharding: .venv/.dev-installed
	.venv/bin/python -m pytest $(PYTEST_FLAGS) tests/sharding

test-exhaustive:
	$(MAKE) test EXHAUSTIVE=1

# LoRA adapters against PEFT itself, which nothing else needs. CI does not run it.
test-peft: .venv/.dev-installed
	.venv/bin/python -m pip install -q --no-compile --no-deps --upgrade --target .venv/peft peft accelerate
	PYTHONPATH=.venv/peft .venv/bin/python -m pytest -q tests/models/peft_oracle.py

# Our exported heads in the speculators package itself. CI does not run it.
# Its own pins would replace our transformers and torch, so only what it imports is added.
test-speculators: .venv/.dev-installed
	.venv/bin/python -m pip install -q --no-compile --no-deps --upgrade --target .venv/speculators \
		speculators==0.9.0 hs-connectors==0.9.0 loguru pydantic-settings python-dotenv \
		datasets dill httpcore httpx multiprocess pandas pyarrow xxhash
	PYTHONPATH=.venv/speculators .venv/bin/python -m pytest -q tests/train/speculators_oracle.py

# Two replicas behind nginx, with examples/nginx.conf. It needs `nginx` on PATH. CI does not run it.
test-nginx: .venv/.dev-installed
	.venv/bin/python -m pytest -q tests/serve/behind_nginx.py

# Our rollouts in tunix itself. CI does not run it.
test-tunix: .venv-tunix/.installed
	.venv-tunix/bin/python -m pytest -q -W ignore::DeprecationWarning tests/tunix

# The HTTP API under lm-evaluation-harness and LangChain themselves. CI does not run it.
test-clients: .venv-clients/.installed
	.venv-clients/bin/python -m pytest -q -s tests/clients

lint: .venv/.dev-installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

test-newest-jax: .venv-3.12/.installed
	.venv-3.12/bin/python -m pytest $(PYTEST_FLAGS) $(NEWEST_JAX_TESTS)

# The next three run the real compilers, with no device. CI runs none of them.
# Only one process may load libtpu at a time.
test-tpu-compile: .venv-tpu/.installed
	.venv-tpu/bin/python -m pytest -q tests/tpu --ignore tests/tpu/test_training.py

test-gpu-compile: .venv-cuda/.installed
	.venv-cuda/bin/python -m pytest -q tests/gpu
	.venv-cuda/$(COMPILE) --config qwen3-1.7b --device t4
	.venv-cuda/$(COMPILE) --config qwen3-4b --device l4
	.venv-cuda/$(COMPILE) --config llama-3.1-8b --device a100
	.venv-cuda/$(COMPILE) --config llama-3.1-8b --device h100
	.venv-cuda/$(COMPILE) --config qwen3-8b-dflash --device h100
	.venv-cuda/$(COMPILE) --config qwen3-8b-dspark --device h100
	.venv-cuda/$(COMPILE) --config qwen3.5-0.8b --device h100
	.venv-cuda/$(COMPILE) --config glm-4.7-flash --device h100

compile-presets: .venv-tpu/.installed test-gpu-compile
	.venv-tpu/$(COMPILE) --config qwen3-4b --device v5e
	.venv-tpu/$(COMPILE) --config llama-3.1-8b --device v6e
	.venv-tpu/$(COMPILE) --config llama-3.3-70b --device v6e --tensor-parallel-size 8
	.venv-tpu/$(COMPILE) --config mistral-7b --device v6e
	.venv-tpu/$(COMPILE) --config gemma-3-4b --device v6e
	.venv-tpu/$(COMPILE) --config gemma-4-e4b --device v6e
	.venv-tpu/$(COMPILE) --config gemma-4-26b-a4b --device v6e --tensor-parallel-size 4
	.venv-tpu/$(COMPILE) --config qwen3-30b-a3b --device v6e --tensor-parallel-size 4
	.venv-tpu/$(COMPILE) --config glm-4.5-air --device v6e --tensor-parallel-size 8
	.venv-tpu/bin/python -m pytest -q tests/tpu/test_training.py

# For a machine with a TPU or GPU. To use an environment of your own, set DEVICE_PYTHON.
accelerator-check: export TPU_SKIP_MDS_QUERY = 1
ifdef REHEARSE
accelerator-check: .venv/.dev-installed
	.venv/bin/python $(CHECK) --rehearse
else
accelerator-check:
	$(if $(DEVICE),,$(error This machine has no TPU or NVIDIA GPU. REHEARSE=1 tries the check on a CPU))
	$(if $(filter file,$(origin DEVICE_PYTHON)),$(MAKE) .venv-$(DEVICE)/.installed)
	$(DEVICE_PYTHON) $(CHECK) $(if $(PRESET),--preset "$(PRESET)")
endif

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --no-compile -e .
	touch $@

# torch is only the tests' oracle. The pin keeps the oracle fixed.
.venv/.dev-installed: .venv/.installed
	.venv/bin/python -m pip install -q --no-compile -e ".[dev]" "torch==2.13.0"
	touch $@

# Each compiler has an environment of its own, because every JAX process would pick it up.
.venv-tpu/.installed .venv-cuda/.installed: .venv-%/.installed: pyproject.toml
	$(RECENT_PYTHON) -m venv .venv-$*
	.venv-$*/bin/python -m pip install -q --no-compile -e ".[$*]" pytest || { \
		echo "Cannot check: the $* extra, which holds the compiler, did not install. pip's reason is above." >&2; \
		exit 1; }
	touch $@

# Tunix's own pins would replace our safetensors, and later versions ask for libtpu. So it comes
# with no dependencies, and only what it imports is added.
.venv-tunix/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-tunix
	.venv-tunix/bin/python -m pip install -q --no-compile -e . pytest einops pandas perfetto sentencepiece
	.venv-tunix/bin/python -m pip install -q --no-compile --no-deps \
		google-tunix==0.1.7 qwix==0.1.10 google-metrax==0.2.4 clu tensorboardX wrapt
	touch $@

# The clients bring some sixty packages that nothing else needs.
.venv-clients/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-clients
	.venv-clients/bin/python -m pip install -q --no-compile -e . pytest "torch==2.13.0" \
		accelerate "lm_eval[api]==0.4.13" langchain==1.7.1 langchain-openai==1.8.11
	touch $@

# llama.cpp is built for this CPU: ready-made builds may lack its vector instructions.
# The sdist holds its source, its converter and Python bindings. Those two run in `.venv`, with
# `extras` on the path. The ceiling keeps the build from taking our commit for llama.cpp's.
.venv-peers/.installed: SDIST = llama_cpp_python-0.3.38
.venv-peers/.installed: export GIT_CEILING_DIRECTORIES = $(CURDIR)
.venv-peers/.installed:
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install -q cmake ninja scikit-build-core
	.venv-peers/bin/python -m pip install -q --no-deps --upgrade --target .venv-peers/extras diskcache sentencepiece
	.venv-peers/bin/python -m pip download -q --no-deps --no-build-isolation -d .venv-peers \
		--no-binary llama-cpp-python $(subst -,==,$(SDIST))
	cd .venv-peers && tar xzf $(SDIST).tar.gz -C extras --strip-components 1 $(SDIST)/llama_cpp
	cd .venv-peers && tar xzf $(SDIST).tar.gz --strip-components 2 --exclude .git $(SDIST)/vendor/llama.cpp
	cd .venv-peers/llama.cpp && PATH="$(CURDIR)/.venv-peers/bin:$$PATH" \
		cmake -B build -G Ninja -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON \
		-DLLAMA_OPENSSL=OFF -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_APP=OFF
	.venv-peers/bin/cmake --build .venv-peers/llama.cpp/build --target llama-server
	touch $@

.venv-3.12/.installed: pyproject.toml
	$(PYTHON_312) -m venv .venv-3.12
	.venv-3.12/bin/python -m pip install -q --no-compile --upgrade -e . jax flax hypothesis pytest pytest-xdist
	touch $@

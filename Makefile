# Each target sets up what it needs in a virtual environment of its own.
PYTHON ?= python3
PYTEST_FLAGS ?= -n auto
LOADER_TESTS ?= tests/loaders

.PHONY: demo gpu test lint docs test-oldest test-runtimes test-consumers test-loaders test-arm test-windows benchmark benchmark-devices benchmark-float16 benchmark-language
.PHONY: tensorrt test-tensorrt test-webgpu

demo: .venv-demo/ready
	PATH="$(CURDIR)/.venv-demo/bin:$$PATH" $(MAKE) --no-print-directory -C examples

# The two builds of the runtime share their files, so the CPU build goes before the other comes.
gpu: .venv-gpu/ready

# The GPU build links TensorRT 10, for CUDA 13. pip fetches its libraries from NVIDIA's own index.
tensorrt: .venv-gpu/ready
	.venv-gpu/bin/pip install -q --disable-pip-version-check 'tensorrt-cu13-libs>=10,<11'

test: .venv/ready
	.venv/bin/pytest $(PYTEST_FLAGS)

lint: .venv/ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

docs: .venv/ready
	.venv/bin/python tests/reference.py > docs/commands.md

test-oldest: .venv-oldest/ready
	.venv-oldest/bin/pytest $(PYTEST_FLAGS)

# Needs Python 3.11, for which the oldest of these releases were built.
test-runtimes: .venv/ready
	.venv/bin/pytest -m runtimes tests/runtime/test_oldest_runtimes.py

test-consumers: .venv-consumers/ready .venv-provider/ready .venv-plugins/ready
	.venv-consumers/bin/pytest -m consumers tests/runtime/test_consumers.py
	.venv-provider/bin/pytest -m consumers tests/runtime/test_provider.py
	.venv-plugins/bin/pytest -m consumers tests/runtime/test_plugins.py

# Needs Node, Chromium and what test-webgpu needs, and downloads three models.
test-loaders: export VK_ICD_FILENAMES = $(CURDIR)/.venv-loaders/mesa/share/vulkan/icd.d/lvp_icd.x86_64.json
test-loaders: export ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER = 1
test-loaders: .venv-loaders/ready
	npm install --silent --ignore-scripts --no-package-lock --prefix tests/loaders
	.venv-loaders/bin/pytest -s -m loaders $(LOADER_TESTS)

# Needs no GPU.
test-tensorrt: .venv-tensorrt/ready
	.venv-tensorrt/bin/pytest -m tensorrt_builder tests/runtime/test_tensorrt_builder.py

# Needs micromamba, and the Vulkan loader (Debian's libvulkan1). Mesa's software driver stands in for a GPU.
test-webgpu: export VK_ICD_FILENAMES = $(CURDIR)/.venv-webgpu/mesa/share/vulkan/icd.d/lvp_icd.x86_64.json
test-webgpu: export ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER = 1
test-webgpu: .venv-webgpu/ready
	.venv-webgpu/bin/pytest -m webgpu tests/runtime/test_webgpu.py

# Needs qemu-user.
test-arm:
	tests/arm.sh $(CURDIR)/.venv-arm

# Needs wine, micromamba and binutils. TESTS takes pytest's arguments, to run only some.
test-windows:
	tests/windows.sh $(CURDIR)/.venv-windows $(TESTS)

benchmark: .venv-peers/ready
	.venv-peers/bin/python tests/benchmarks/peers.py $(SUITE) $(BENCHMARK_FLAGS)

benchmark-devices: .venv-peers/ready
	.venv-peers/bin/python tests/benchmarks/devices.py $(SUITE) $(TARGET)

benchmark-float16: .venv-peers/ready
	.venv-peers/bin/python tests/benchmarks/halving.py $(SUITE) $(BENCHMARK_FLAGS)

benchmark-language: .venv-peers/ready
	.venv-peers/bin/python tests/benchmarks/language.py $(SUITE)

.venv/ready: PACKAGES = -e '.[dev]'
.venv-demo/ready: PACKAGES = -e '.[demo]'
.venv-gpu/ready: PACKAGES = '.[text,audio]'
.venv-gpu/ready: THEN = $(@D)/bin/pip uninstall -qy onnxruntime && $(@D)/bin/pip install -q 'onnxruntime-gpu[cuda,cudnn]'
.venv-oldest/ready: PACKAGES = -e '.[dev]' onnxruntime==1.24.1 'tokenizers<1'
.venv-consumers/ready: PACKAGES = -e '.[dev]' openvino apache-tvm
.venv-loaders/ready: PACKAGES = -e '.[dev,webgpu]' optimum-onnx 'sentence-transformers<5.2' onnxruntime-genai
.venv-tensorrt/ready: PACKAGES = -e '.[dev,tensorrt-rtx]'
.venv-peers/ready: PACKAGES = -e '.[text,audio]' nncf openvino
.venv-plugins/ready: PACKAGES = -e '.[dev]' onnxruntime-qnn onnxruntime-extensions
.venv-webgpu/ready: PACKAGES = -e '.[dev,webgpu]'
.venv-webgpu/ready .venv-loaders/ready: THEN = micromamba create -qy -p $(CURDIR)/$(@D)/mesa -c conda-forge mesa-lavapipe
.venv-provider/ready: PACKAGES = -e '.[dev]'
.venv-provider/ready: THEN = $(@D)/bin/pip uninstall -qy onnxruntime && $(@D)/bin/pip install -q onnxruntime-openvino

%/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q --disable-pip-version-check $(PACKAGES)
	$(THEN)
	touch $@

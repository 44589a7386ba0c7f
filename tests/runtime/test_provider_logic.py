"""Starting a GPU's or a plugin's provider, with fakes in place of the hardware."""

import os
import sys
from types import SimpleNamespace

import onnxruntime as ort
import pytest

from quantkit.runtime import plugins, providers

CUDA, TENSORRT, CPU = "CUDAExecutionProvider", "TensorrtExecutionProvider", "CPUExecutionProvider"


@pytest.fixture(autouse=True)
def fresh_caches():
    cached = (providers.load_libraries, plugins.installed_plugins, plugins.plugin_devices)
    for each in cached:
        each.cache_clear()
    yield
    for each in cached:
        each.cache_clear()


@pytest.fixture
def machine(monkeypatch, project):
    """Sessions compute on the CPU, and claim the providers in `starts`. What they were asked for goes into `events`."""
    state = SimpleNamespace(events=[], starts=[], log=b"")

    class Session(ort.InferenceSession):
        def __init__(self, source, options, providers, **settings):
            state.events.append(providers)
            os.write(2, state.log)
            super().__init__(source, options, providers=[CPU])

        def get_providers(self):
            return [*state.starts, CPU]

        def get_provider_graph_assignment_info(self):
            return [SimpleNamespace(ep_name=state.starts[0], get_nodes=lambda: [None])]

    monkeypatch.setattr(ort, "InferenceSession", Session)
    monkeypatch.setattr(ort, "get_available_providers", lambda: [TENSORRT, CUDA, CPU])
    monkeypatch.setattr(ort, "preload_dlls", lambda: state.events.append("libraries"))
    return state


LINE = "compare model.onnx model.onnx --data samples.npy --provider"


def test_pips_libraries_load_first_and_cuda_stands_behind_tensorrt(cli, machine):
    machine.starts = [TENSORRT, CUDA]
    cli(f"{LINE} tensorrt --provider-option device_id=1 --provider-option trt_fp16_enable=1")
    chain = [(TENSORRT, {"device_id": "1", "trt_fp16_enable": "1"}), (CUDA, {"device_id": "1"})]
    assert machine.events[:2] == ["libraries", chain] and machine.events.count("libraries") == 1


def test_tensorrt_is_loaded_from_its_pip_package_before_the_session_opens(cli, machine, monkeypatch, tmp_path):
    (tmp_path / "tensorrt_libs.py").write_text("import onnxruntime\nonnxruntime.preload_dlls()")
    monkeypatch.syspath_prepend(tmp_path)
    machine.starts = [TENSORRT, CUDA]
    try:
        cli(f"{LINE} tensorrt")
    finally:
        sys.modules.pop("tensorrt_libs", None)
    assert machine.events[:2] == ["libraries", "libraries"]


@pytest.mark.parametrize(("models", "in_int8"), [(1, [True]), (3, [False, True, True])])
def test_a_table_leaves_the_baseline_in_float(cli, machine, monkeypatch, models, in_int8):
    cli("calibrate model.onnx --data samples.npy -o model.calib")
    machine.events.clear()
    machine.starts = [TENSORRT, CUDA]
    # Both of these would need the GPU.
    monkeypatch.setattr("quantkit.commands.bench.peak_memory", lambda *given: None)
    monkeypatch.setattr("quantkit.runtime.session.Session.bound_on", lambda *given: lambda: None)
    cli(f"bench {'model.onnx ' * models} --provider tensorrt --calibration model.calib --runs 2")
    opened = [event[0][1] for event in machine.events if event != "libraries"]
    assert ["trt_int8_enable" in options for options in opened] == in_int8


@pytest.mark.parametrize(
    ("log", "library"),
    [
        (b"error: libnvinfer.so.10: cannot open shared object file", "libnvinfer.so.10, of TensorRT 10"),
        (b"Failed to load library x.so with error: libcudnn.so.9: cannot open shared object file", "libcudnn.so.9"),
        (
            'Error loading "x.dll" which depends on "cublasLt64_12.dll" which is missing.'.encode("utf-16-le"),
            "cublasLt",
        ),
    ],
)
def test_a_provider_that_does_not_start_names_its_missing_library(cli, machine, log, library):
    machine.log = log
    assert f"it needs {library}" in cli(f"{LINE} cuda", code=1).err


@pytest.fixture
def plugin(monkeypatch, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "onnxruntime_ep_toy.py").write_text(
        "get_ep_name = lambda: 'ToyExecutionProvider'\nget_library_path = lambda: 'libtoy.so'\n"
    )
    monkeypatch.syspath_prepend(tmp_path / "site")
    yield "ToyExecutionProvider"
    sys.modules.pop("onnxruntime_ep_toy", None)


def test_a_plugin_is_registered_once_and_given_its_device(cli, machine, plugin, monkeypatch):
    device, machine.starts = SimpleNamespace(ep_name=plugin), [plugin]
    monkeypatch.setattr(ort, "register_execution_provider_library", lambda *given: machine.events.append(given))
    monkeypatch.setattr(ort, "get_ep_devices", lambda: [SimpleNamespace(ep_name=CPU), device])
    monkeypatch.setattr(ort.SessionOptions, "add_provider_for_devices", lambda _, *given: machine.events.append(given))
    cli(f"{LINE} toy --provider-option speed=high")
    assert machine.events[:2] == [(plugin, "libtoy.so"), ([device], {"speed": "high"})]
    assert machine.events.count((plugin, "libtoy.so")) == 1


def test_a_plugin_that_cannot_start_says_why(cli, project, plugin, monkeypatch):
    assert "onnxruntime_ep_toy does not load" in cli(f"{LINE} toy", code=1).err
    monkeypatch.setattr(ort, "register_execution_provider_library", lambda *given: None)
    assert "finds no device" in cli(f"{LINE} toy", code=1).err


def test_an_absent_plugin_is_named_by_its_package(cli, project, monkeypatch):
    monkeypatch.setattr(providers, "installed_plugins", dict)
    assert "pip install onnxruntime-qnn" in cli(f"{LINE} qnn", code=1).err

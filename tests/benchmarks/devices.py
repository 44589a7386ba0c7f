"""quantkit beside each device's own tool, on the suite that peers.py describes. Prints Markdown.

openvino: NNCF, both on OpenVINO's runtime. qnn: ONNX Runtime's get_qnn_qdq_config, both simulated in float.
For qnn, a transformer's entry needs `length`, to which its texts are padded or cut.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from peers import data_of, eval_options, nncf_quantized, peer_inputs, read_suite
from processes import header, row

import quantkit
from quantkit.data.config import DataConfig
from quantkit.data.dataset import open_dataset
from quantkit.evaluate.config import EvaluationConfig
from quantkit.evaluate.evaluator import open_evaluator
from quantkit.evaluate.ranked_rows import find_rankings
from quantkit.evaluate.reference import Reference
from quantkit.evaluate.runners import open_runner
from quantkit.graph.load import load
from quantkit.runtime.providers import Runtime
from quantkit.workloads.bundle import facts_of


class OpenVino:
    def __init__(self, model, names):
        import openvino

        self.names = names
        # Without the hint, a CPU that has bfloat16 would compute the float layers in that.
        settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32"}
        self.request = openvino.Core().compile_model(model, "CPU", settings).create_infer_request()

    def run(self, feed):
        return dict(zip(self.names, self.request.infer(feed).to_tuple(), strict=True))


def median_times(runners, feeds, turns=60):
    times = np.empty((turns, len(runners)))
    for turn in range(turns):
        for index, runner in enumerate(runners):
            runner.run(feed := feeds[turn % len(feeds)])
            start = time.perf_counter()
            runner.run(feed)
            times[turn, index] = time.perf_counter() - start
    return np.median(times, 0)


def on_openvino(suite, folder):
    import openvino

    header("Model", "Tool", "SQNR, dB", "Agreement, %", "Speed over float")
    for name, entry in suite.items():
        # NNCF is at its best on OpenVINO's own form of the model.
        theirs = nncf_quantized(entry, lambda model: openvino.Core().read_model(model.SerializeToString()))
        quantkit.quantize_static(entry["model"], folder / "ours.onnx", **data_of(entry), target="openvino")
        source, options = load(entry["model"]), eval_options(entry)
        reference = Reference(
            lambda model=source.model: open_runner(model, Runtime(), "float"),
            open_dataset(DataConfig.of(options), facts_of(source)),
        )
        judge = open_evaluator(reference, facts_of(source), EvaluationConfig.of(options), find_rankings(source.model))
        names = [each.name for each in onnx.load(entry["model"], load_external_data=False).graph.output]
        runners = [OpenVino(model, names) for model in (entry["model"], theirs, folder / "ours.onnx")]
        checks = [judge.compare(runner).check() for runner in runners[1:]]
        times = median_times(runners, [sample.load() for sample in judge.dataset.samples[:8]])
        for tool, check, own in zip(("NNCF", "quantkit"), checks, times[1:], strict=True):
            agreement = f"{check.agreement.percent:.1f}" if check.agreement else "-"
            row(name, tool, f"{check.sqnr_db:.1f}", agreement, f"{times[0] / own:.2f}")


def with_qnn_config(model, feeds, activation_type, output):
    """Its documented steps, with per-channel int8 weights."""
    from onnxruntime import quantization
    from onnxruntime.quantization.execution_providers import qnn

    for value in model.graph.input:
        for size, fixed in zip(value.type.tensor_type.shape.dim, feeds[0][value.name].shape, strict=True):
            size.dim_value = fixed
    # Its users soften an attention mask by hand, since no grid holds -3e38 beside the scores.
    held = (each.t for node in model.graph.node for each in node.attribute if each.HasField("t"))
    for tensor in (*model.graph.initializer, *held):
        if tensor.data_type == tensor.FLOAT and (array := onnx.numpy_helper.to_array(tensor)).min(initial=0) < -100:
            tensor.CopyFrom(onnx.numpy_helper.from_array(np.maximum(array, np.float32(-100)), tensor.name))
    # Its preprocessing fails on a model that has metadata.
    del model.metadata_props[:]
    onnx.save(model, prepared := output.with_suffix(".prepared"))
    qnn.qnn_preprocess_model(prepared, prepared, fuse_layernorm=True)
    left = iter(feeds)
    reader = type("Reader", (quantization.CalibrationDataReader,), {"get_next": lambda self: next(left, None)})()
    types = {
        "activation_type": quantization.QuantType[f"QUInt{activation_type[4:]}"],
        "weight_type": quantization.QuantType.QInt8,
    }
    quantization.quantize(prepared, output, qnn.get_qnn_qdq_config(prepared, reader, per_channel=True, **types))


def on_qnn(suite, folder):
    import oracles

    header("Model", "Activations", "ONNX Runtime, dB", "quantkit, dB")
    for name, entry in suite.items():

        def fitted(samples, entry=entry):
            feeds, length = [sample.load() for sample in samples], entry.get("length")
            if length is None:
                return feeds
            return [
                {key: np.pad(ids, [(0, 0), (0, length)])[:, :length] for key, ids in feed.items()} for feed in feeds
            ]

        def real_outputs(session, feeds):
            """A padding token's output is never used."""
            outputs = ((session.run(None, feed)[0], feed.get("attention_mask")) for feed in feeds)
            return np.concatenate([(y if mask is None else y[mask > 0]).ravel() for y, mask in outputs]).astype(float)

        feeds, held_out = (
            fitted(peer_inputs(entry)[1]),
            fitted(open_dataset(DataConfig.of(eval_options(entry)), facts_of(load(entry["model"]))).samples),
        )
        expected = real_outputs(oracles.session(entry["model"]), held_out)
        shapes = {key: array.shape for key, array in feeds[0].items()}
        for kind in ("uint8", "uint16"):
            paths = folder / "theirs.onnx", folder / "ours.onnx"
            with_qnn_config(peer_inputs(entry)[0], feeds, kind, paths[0])
            quantkit.quantize_static(
                entry["model"], paths[1], data=feeds, target="qnn", activation_type=kind, input_shape=shapes
            )
            found = (real_outputs(oracles.session(path, simulated=True), held_out) for path in paths)
            row(name, kind, *(f"{oracles.decibels(expected, each):.1f}" for each in found))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", type=Path)
    parser.add_argument("target", choices=("openvino", "qnn"))
    parser.add_argument("names", nargs="*", help="the suite's models; all by default")
    arguments = parser.parse_args()
    sys.path.insert(0, str(Path(__file__).parent.parent))
    models = {name: entry for name, entry in read_suite(arguments.suite).items() if name in (arguments.names or [name])}
    with tempfile.TemporaryDirectory() as scratch:
        (on_openvino if arguments.target == "openvino" else on_qnn)(models, Path(scratch))

"""quantkit beside ONNX Runtime's own quantizer and NNCF, on your models and data. Prints Markdown.

The suite is a TOML file with a table for each model; its paths are relative to it:

    [resnet18]
    model = "resnet18.onnx"
    data = "photos/calibration"
    eval_data = "photos/evaluation"
    images = { preset = "imagenet" }   # or any other keywords that prepare images
    limit = 128           # optional, and so is eval_limit
    transformer = false   # whether the peers get their settings for transformers
    detector = false      # whether the peers are told to leave the head in float
"""

import argparse
import os
import tempfile
import tomllib
from pathlib import Path
from typing import get_args

import onnx
from processes import cost, header, row

import quantkit
from quantkit.options.catalog import Step

os.environ |= dict.fromkeys(("ORT_DISABLE_TELEMETRY", "OPENVINO_TELEMETRY_OPTOUT", "NNCF_CI"), "1")


_PATHS = {"model", "data", "eval_data", "genai", "genai_int4"}


def read_suite(path):
    suite = tomllib.loads(path.read_text())
    return {
        name: entry | {key: path.parent / entry[key] for key in entry.keys() & _PATHS} for name, entry in suite.items()
    }


def data_of(entry):
    return {key: entry[key] for key in ("data", "limit") if key in entry} | entry.get("images", {})


def peer_inputs(entry):
    """The model at opset 13 or more, which per-channel scales need, and the very samples that quantkit gets."""
    from quantkit.data.config import DataConfig
    from quantkit.data.dataset import open_dataset
    from quantkit.graph.load import load
    from quantkit.workloads.bundle import facts_of

    samples, model = (
        open_dataset(DataConfig.of(data_of(entry)), facts_of(load(entry["model"]))).samples,
        onnx.load(entry["model"]),
    )
    return onnx.version_converter.convert_version(model, 13) if model.opset_import[0].version < 13 else model, samples


def with_onnxruntime(entry, output):
    """Its documented settings for x86 without VNNI."""
    from onnxruntime import quantization

    model, samples = peer_inputs(entry)
    feeds = (sample.load() for sample in samples)
    reader = type("Reader", (quantization.CalibrationDataReader,), {"get_next": lambda self: next(feeds, None)})()
    quantization.quant_pre_process(model, prepared := output.with_suffix(".prepared"), auto_merge=True)
    settings = {"activation_type": quantization.QuantType.QUInt8, "per_channel": True, "reduce_range": True}
    if entry.get("transformer"):
        settings["op_types_to_quantize"] = ["MatMul"]
        settings["extra_options"] = {"MatMulConstBOnly": True, "OpTypesToExcludeOutputQuantization": ["MatMul"]}
    if entry.get("detector"):
        settings["nodes_to_exclude"] = head_of(onnx.load(prepared))
    quantization.quantize_static(prepared, output, reader, **settings)


def head_of(model):
    """The nodes behind the last convolutions, which users of YOLO exclude by hand."""
    needed, head = set(), []
    for node in reversed(model.graph.node):
        if node.op_type == "Conv" or needed.intersection(node.output):
            needed.update(node.input)
        else:
            head.append(node.name)
    return head


def nncf_quantized(entry, convert=lambda model: model):
    import nncf

    model, samples = peer_inputs(entry)
    settings = {
        "preset": nncf.QuantizationPreset.MIXED,
        "model_type": nncf.ModelType.TRANSFORMER if entry.get("transformer") else None,
        "advanced_parameters": nncf.AdvancedQuantizationParameters(overflow_fix=nncf.OverflowFix.ENABLE),
    }
    if entry.get("detector"):
        settings["ignored_scope"] = nncf.IgnoredScope(names=head_of(model), validate=False)
    dataset = nncf.Dataset(samples, lambda sample: sample.load())
    return nncf.quantize(convert(model), dataset, subset_size=len(samples), **settings)


TOOLS = {
    "ONNX Runtime": with_onnxruntime,
    "NNCF": lambda entry, output: onnx.save(nncf_quantized(entry), output),
    "`quantize`": lambda entry, output: quantkit.quantize(entry["model"], output, **data_of(entry)),
    "`quantize-static`": lambda entry, output: quantkit.quantize_static(entry["model"], output, **data_of(entry)),
    "`quantize-static`, high": lambda entry, output: quantkit.quantize_static(
        entry["model"], output, **data_of(entry), effort="high"
    ),
}


def eval_options(entry):
    options = {"data": entry["eval_data"], "limit": entry.get("eval_limit"), **entry.get("images", {})}
    return {key: value for key, value in options.items() if value is not None}


def checked(entry, quantized):
    return quantkit.compare(entry["model"], quantized, **eval_options(entry)).report["check"]


def compare_tools(path, suite, folder, tools):
    header("Model", "Tool", "SQNR, dB", "Agreement, %", "Speed over float", "MB", "Made in, s", "Peak MB")
    for name, entry in suite.items():
        outputs = [folder / f"{index}.onnx" for index in range(len(tools))]
        costs = [
            cost(__file__, path, "--make", tool, name, output) for tool, output in zip(tools, outputs, strict=True)
        ]
        timed = quantkit.bench([entry["model"], *outputs], **data_of(entry), runs=20, warmup=2).report["results"][1:]
        for tool, output, (seconds, peak), timing in zip(tools, outputs, costs, timed, strict=True):
            check = checked(entry, output)
            agreement = f"{check['agreement']['percent']:.1f}" if check["agreement"] else "-"
            figures = f"{timing['speedup']:.2f}", f"{timing['bytes'] / 1e6:.1f}", f"{seconds:.0f}", f"{peak:.0f}"
            row(name, tool, f"{check['sqnr_db']:.1f}", agreement, *figures)


def compare_steps(suite):
    # A calibration file holds no samples, so the steps that need some do not run.
    steps = [step for step in get_args(Step) if step not in ("repair", "token-scales")]
    header("Model", "With all, dB", *(f"`{step}`" for step in steps))
    for name, entry in suite.items():
        calibration = quantkit.calibrate(entry["model"], **data_of(entry)).content
        default, *without = (
            checked(entry, quantkit.quantize_static(entry["model"], calibration=calibration, skip=step).model)[
                "sqnr_db"
            ]
            for step in (None, *steps)
        )
        row(name, f"{default:.1f}", *(f"{default - each:+.1f}" for each in without))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", type=Path)
    parser.add_argument("--steps", action="store_true", help="measure what each accuracy step adds, in place of peers")
    parser.add_argument("--tool", action="append", choices=TOOLS, help="run only this tool; repeatable")
    parser.add_argument("--make", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    models = read_suite(arguments.suite)
    if arguments.make:
        TOOLS[arguments.make[0]](models[arguments.make[1]], Path(arguments.make[2]))
    elif arguments.steps:
        compare_steps(models)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            compare_tools(arguments.suite, models, Path(scratch), arguments.tool or list(TOOLS))

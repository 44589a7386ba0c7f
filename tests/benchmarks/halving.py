"""--weight-type float16 beside ONNX Runtime's converter and ModelOpt's AutoCast. Prints Markdown.

The suite is the one that peers.py describes, and a model may also be a folder. Every tool keeps the types of the inputs
and outputs, and every result is judged by `quantkit compare`, which rounds float16 as a GPU does.
"""

import argparse
import shutil
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from peers import data_of, eval_options, peer_inputs, read_suite
from processes import header, row

import quantkit


def files_of(model):
    return sorted(model.glob("*.onnx")) if model.is_dir() else [model]


def file_by_file(entry, output, convert):
    """A peer converts single files, so the rest of a folder is copied."""
    if not entry["model"].is_dir():
        return convert(entry["model"], output)
    shutil.copytree(entry["model"], output, ignore=shutil.ignore_patterns("*.onnx"))
    for source in files_of(entry["model"]):
        convert(source, output / source.name)


def with_onnxruntime(entry, output):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    def convert(source, destination):
        onnx.save(convert_float_to_float16(onnx.load(source), keep_io_types=True), destination)

    file_by_file(entry, output, convert)


def with_autocast(entry, output, python):
    """A file gets the same samples as quantkit. The parts of a folder get AutoCast's own random inputs."""
    flags = ["--keep_io_types"]
    if not entry["model"].is_dir():
        samples = output.with_suffix(".samples")
        samples.mkdir()
        for sample in peer_inputs(entry)[1]:
            np.savez(samples / f"{sample.index}.npz", **sample.load())
        flags += ["--calibration_data", samples]

    def convert(source, destination):
        command = [python, "-m", "modelopt.onnx.autocast", "--onnx_path", source, "--output_path", destination, *flags]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(done.stderr.strip().splitlines()[-1])

    file_by_file(entry, output, convert)


def with_quantkit(entry, output):
    quantkit.quantize_dynamic(entry["model"], output, weight_type="float16", force=True, **data_of(entry))


def count_casts(graph):
    """Only Casts to a float type are counted."""
    count = 0
    for node in graph.node:
        for attribute in node.attribute:
            count += count_casts(attribute.g)
            count += attribute.name == "to" and attribute.i in (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16)
    return count


def figures(entry, output):
    report = quantkit.compare(entry["model"], output, **eval_options(entry)).report
    check = report["check"]
    casts = sum(count_casts(onnx.load(path, load_external_data=False).graph) for path in files_of(output))
    sqnr = "not finite" if any(each["new_non_finite"] for each in check["outputs"]) else f"{check['sqnr_db']:.1f}"
    agreement = (check["agreement"] or {}).get("percent")
    size = 100 * report["bytes"]["quantized"] / report["bytes"]["float"]
    return sqnr, "-" if agreement is None else f"{agreement:.1f}", f"{size:.0f}", casts


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", type=Path)
    parser.add_argument("--autocast", metavar="PYTHON", help="a Python that has nvidia-modelopt[onnx]")
    arguments = parser.parse_args()
    tools = {"ONNX Runtime": with_onnxruntime}
    if arguments.autocast:
        tools["AutoCast"] = partial(with_autocast, python=arguments.autocast)
    tools["quantkit"] = with_quantkit
    header("Model", "Tool", "SQNR, dB", "Agreement, %", "Size, %", "Casts")
    for name, entry in read_suite(arguments.suite).items():
        for tool, convert in tools.items():
            with tempfile.TemporaryDirectory() as folder:
                output = Path(folder) / entry["model"].name
                try:
                    convert(entry, output)
                    row(name, tool, *figures(entry, output))
                except Exception as error:
                    row(name, tool, f"fails: {' '.join(str(error).split())[:200]}", "-", "-", "-")


if __name__ == "__main__":
    main()

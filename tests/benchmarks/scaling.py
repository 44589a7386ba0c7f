"""How time and memory grow with nodes, samples and weights, on generated models. Prints Markdown."""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from processes import cost, header, row, unmapped_cost

sys.path.insert(0, str(Path(__file__).parent.parent))
import nets
from llama import Llama


def quantkit(line):
    return cost("-m", "quantkit", *line.split())


def tenfold(what, small, large):
    (seconds, peak), (more_seconds, more_peak) = quantkit(small), quantkit(large)
    row(what, f"{seconds:.1f} s, {peak:.0f} MB", f"{more_seconds / seconds:.1f}x", f"{more_peak / peak:.2f}x")


def growth(folder):
    header("Ten times the", "Small run", "Time", "Memory")
    for nodes in (1000, 10_000):
        onnx.save(nets.chain(nodes // 2), folder / f"{nodes}.onnx")
    line = f"quantize-static {folder}/{{}}.onnx --random {{}} -o {folder}/out.onnx"
    tenfold("nodes (1,000 to 10,000)", line.format(1000, 4), line.format(10_000, 4))
    onnx.save(nets.classifier((1, 3, 224, 224)), folder / "cnn.onnx")
    tenfold("samples (128 to 1,280)", line.format("cnn", 128), line.format("cnn", 1280))


def large_model(folder, width=4096, layers=38):
    net = nets.Net()
    x = net.input("x", [1, 4, width])
    with (folder / "weights").open("wb") as file:
        for index in range(layers):
            tensor = onnx.TensorProto(
                name=f"w{index}", dims=[width, width], data_type=nets.FLOAT, data_location="EXTERNAL"
            )
            for key, value in {"location": "weights", "offset": file.tell(), "length": 4 * width**2}.items():
                tensor.external_data.add(key=key, value=str(value))
            file.write((net.rng.random((width, width), np.float32) - 0.5) * np.float32((12 / width) ** 0.5))
            net.constants.append(tensor)
            x = net.Tanh(net.MatMul(x, tensor.name))
    (folder / "large.onnx").write_bytes(net.model(x).SerializeToString())
    size = (folder / "weights").stat().st_size / 1e6
    header(f"On {size / 1000:.1f} GB", "Seconds", "Peak memory over the model's size")
    for line in (
        "preprocess large.onnx -o {0}/pre.onnx",
        "calibrate large.onnx --random 4 -o {0}/large.calib",
        "quantize-static large.onnx --calibration {0}/large.calib -o {0}/static.onnx",
        "quantize-dynamic large.onnx -o {0}/dynamic.onnx",
        "compare large.onnx {0}/static.onnx --random 2",
        "bench large.onnx {0}/static.onnx --runs 2 --warmup 0",
        "inspect large.onnx",
    ):
        seconds, peak = quantkit(line.replace("large.onnx", "{0}/large.onnx").format(folder))
        row(line.split()[0], f"{seconds:.0f}", f"{peak / size:.2f}x")


def large_language_model(folder):
    """Memory that is mapped from a file does not count, since the system can drop it."""
    header("Decoder", "GB in float32", "Seconds", "Seconds for each GB", "Peak GB, not mapped", "Allowed GB")
    for blocks, dtype in ((6, "float32"), (24, "float32"), (24, "float16")):
        sizes = {"width": 2048, "heads": 32, "kv_heads": 4, "hidden": 5632, "vocabulary": 4096}
        Llama(blocks=blocks, dtype=dtype, **sizes).save(folder / "lm", save_as_external_data=True, location="weights")
        size = (folder / "lm/weights").stat().st_size / 1e9 * (2 if dtype == "float16" else 1)
        options = ("--random", 4, "--threads", 1, "--force")
        seconds, peak = unmapped_cost(
            "-m", "quantkit", "quantize-dynamic", folder / "lm", "-o", folder / "out", *options
        )
        figures = (size, seconds, seconds / size, peak / 1000, size / 2 + 1.5)
        row(f"{blocks} blocks, {dtype}", *(f"{each:.1f}" for each in figures))
        shutil.rmtree(folder / "lm")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--large", action="store_true", help="run each command on a 2.5 GB model; needs 10 GB of disk")
    parser.add_argument("--language", action="store_true", help="quantize decoders of up to 4.3 GB; needs Linux")
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (large_language_model if asked.language else large_model if asked.large else growth)(Path(scratch))

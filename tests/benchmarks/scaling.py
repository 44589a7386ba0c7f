"""How time and memory grow with nodes, samples and weights, on generated models. Prints Markdown."""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from processes import cost, header, row

sys.path.insert(0, str(Path(__file__).parent.parent))
import decoders
import nets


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
    decoders.save_configs(folder / "lm", vocab_size=32000, max_position_embeddings=256)
    model = decoders.Decoder(width=1024, blocks=34, vocabulary=32000).model()
    onnx.save(model, folder / "lm" / "model.onnx", save_as_external_data=True, location="model.onnx_data")
    del model
    size = (folder / "lm" / "model.onnx_data").stat().st_size / 1e6
    header(f"On a decoder of {size / 1000:.2f} GB", "Seconds", "Peak MB", "Allowed: 2.5 times the model, plus 1 GB")
    for texts in (8, 80):
        decoders.save_texts(folder / "texts.txt", texts, 128)
        for line in ("quantize-dynamic {0}/lm -o {0}/out --force", "compare {0}/lm {0}/out"):
            seconds, peak = quantkit(f"{line} --data {{0}}/texts.txt".format(folder))
            row(f"{line.split()[0]}, {texts} texts", f"{seconds:.0f}", f"{peak:.0f}", f"{2.5 * size + 1000:.0f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--large", action="store_true", help="run each command on a 2.5 GB model; needs 10 GB of disk")
    parser.add_argument("--language", action="store_true", help="quantize and compare a decoder of 2 GB")
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (large_language_model if asked.language else large_model if asked.large else growth)(Path(scratch))

"""quantkit beside ONNX Runtime's own quantizers, on exported language and speech models. Prints Markdown.

The suite is a TOML file with a table for each folder; its paths are relative to it:

    [smollm2]
    model = "smollm2"
    data = "fit.txt"
    eval_data = "measure.txt"
    four_bits = true   # optional
    genai = "smollm2-genai"
    genai_int4 = "smollm2-genai-int4"

The last two are optional. They are what ONNX Runtime GenAI's builder writes with -p fp32 and with -p int4.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

import onnx
from peers import read_suite
from processes import header, row

import quantkit


def with_onnxruntime(source, output, four_bits):
    """Per-channel 7-bit weights, as it advises for x86, or 4 bits in blocks of 32."""
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    shutil.copytree(source, output, ignore=shutil.ignore_patterns("*.onnx", "*.onnx?data"))
    for path in source.glob("*.onnx"):
        if four_bits:
            quantizer = MatMulNBitsQuantizer(onnx.load(path), block_size=32, accuracy_level=4)
            quantizer.process()
            quantizer.model.save_model_to_file(str(output / path.name))
        else:
            options = {"op_types_to_quantize": ["MatMul", "Gemm", "Gather"], "extra_options": {"EnableSubgraph": True}}
            quantize_dynamic(path, output / path.name, per_channel=True, reduce_range=True, **options)


def tools(entry):
    model, data = entry["model"], entry["data"]
    yield "ONNX Runtime", lambda output: with_onnxruntime(model, output, False)
    if "genai" in entry:
        yield "ONNX Runtime on GenAI's graph", lambda output: with_onnxruntime(entry["genai"], output, False)
        yield "GenAI's builder, 4 bits", lambda output: shutil.copytree(entry["genai_int4"], output)
    yield "quantkit, no data", lambda output: quantkit.quantize_dynamic(model, output)
    yield "quantkit, with data", lambda output: quantkit.quantize_static(model, output, data=data)
    if entry.get("four_bits"):
        four_bits = {"weight_only": True, "weight_type": "int4"}
        yield "ONNX Runtime, 4 bits", lambda output: with_onnxruntime(model, output, True)
        yield "quantkit, 4 bits", lambda output: quantkit.quantize_dynamic(model, output, data=data, **four_bits)


def compare_tools(name, entry, folder):
    outputs = {}
    for index, (tool, make) in enumerate(tools(entry)):
        make(outputs.setdefault(tool, folder / str(index)))
    timed = quantkit.bench([entry["model"], *outputs.values()], runs=20).report["results"]
    for tool, output in outputs.items():
        # The builder's graph has no position_ids, so it is held against its own float form.
        report = quantkit.compare(
            entry["genai" if "GenAI" in tool else "model"], output, data=entry["eval_data"]
        ).report
        agreement, size = report["check"]["agreement"], report["bytes"]["quantized"]
        speeds = {each["phase"]: f"{each['speedup']:.2f}" for each in timed if each["model"] == str(output)}
        figures = f"{agreement['kl']:.3f}", f"{agreement['percent']:.1f}", speeds["prompt"], speeds["decoding"]
        row(name, tool, *figures, f"{size / 1e6:.0f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", type=Path)
    header("Model", "Tool", "KL", "Equal next tokens, %", "Prompt speed", "Decoding speed", "MB")
    for name, entry in read_suite(parser.parse_args().suite).items():
        with tempfile.TemporaryDirectory() as scratch:
            compare_tools(name, entry, Path(scratch))

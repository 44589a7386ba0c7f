"""A file that is no ONNX model is named for what it is, by its first bytes."""

from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (b"PK\x03\x04archive/data.pkl", "PyTorch"),
        (b"\x1c\0\0\0TFL3\0\0\0\0", "Lite"),
        (b"\x14\0\0\0ORTM\0\0\0\0", "ONNX Runtime's own format"),
        (b'\x40\0\0\0\0\0\0\0{"weight":', "afetensors"),
        (b"ftrt\0\0\0\0", "TensorRT"),
    ],
)
def test_another_format_under_the_suffix_of_onnx(cli, content, named):
    Path("model.onnx").write_bytes(content)
    said = cli("inspect model.onnx", code=1).err
    assert named in said and "truncated" not in said

"""Weights reach the runtime, from memory or in a file, without changing what the model computes."""

import nets
import numpy as np
import onnx
import oracles
import pytest
from llama import Llama, logits_of

import quantkit
from quantkit.runtime import handover, models
from quantkit.workloads import workload


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_weights_in_a_file_give_the_same_model(dtype, monkeypatch, tmp_path):
    folder = Llama(dtype=dtype, hidden=256).save(tmp_path / "lm", save_as_external_data=dtype == "float16")
    usual = quantkit.quantize_dynamic(folder, random=4)
    written = []
    monkeypatch.setattr(
        models, "hand_over_in_file", lambda *given: written.append(given[1]) or handover.hand_over_in_file(*given)
    )
    for module in (handover, workload):
        monkeypatch.setattr(module, "MOST_COPIED", 1000)
    large = quantkit.quantize_dynamic(folder, random=4)
    assert len(written) >= 4 and not any(each.exists() for each in written)
    sides = (logits_of(oracles.session(each.model), [0], [9, 1]) for each in (usual, large))
    assert oracles.decibels(*sides) > 80
    assert large.report["check"]["sqnr_db"] == pytest.approx(usual.report["check"]["sqnr_db"], abs=0.2)


def test_a_large_constant_that_nothing_reads_changes_nothing():
    model = nets.classifier()
    usual = quantkit.quantize_static(model, random=4).model
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((100, 100), "f"), "left over"))
    assert quantkit.quantize_static(model, random=4).model.graph == usual.graph

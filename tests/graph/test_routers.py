import nets
import pytest

import quantkit


@pytest.mark.parametrize("chooses_experts", [True, False])
def test_a_router_stays_in_float_and_a_final_ranking_does_not(chooses_experts):
    net = nets.Net()
    x = net.linear(net.input("x", [4, 256]), 256, 256)
    scores, _ = net.TopK(net.Softmax(net.MatMul(x, net.weights(256, 4), name="scores")), [1], outputs=2)
    result = net.linear(net.Mul(x, scores) if chooses_experts else x, 256, 256)
    report = quantkit.quantize_dynamic(net.model(result, scores)).report
    [mode] = [node["mode"] for node in report["nodes"] if node["name"] == "scores"]
    assert mode == ("float" if chooses_experts else "dynamic")

"""A check judges every output by what it holds, and names a task only on evidence."""

import nets
import numpy as np
import onnx
import onnxruntime as ort
import pytest

import quantkit
from quantkit.workloads import samples


def model_of(net, *outputs):
    """The outputs get whatever types they turn out to have."""
    return net.model(*map(onnx.helper.make_empty_tensor_value_info, outputs))


def passing_on(shape, change=lambda net, x: net.Identity(x)):
    net = nets.Net()
    return model_of(net, net.Identity(change(net, net.input("x", shape)), out="y"))


def feeds(arrays):
    return [{"x": np.float32(each)} for each in arrays]


def report_of(original, changed, arrays, **options):
    try:
        return quantkit.compare(original, changed, data=feeds(arrays), **options).report
    except quantkit.GateError as error:
        return error.report


def with_leads(changed, count=40, classes=10):
    """Logits whose winner leads by 0.01 in the first samples, so that `nudged` changes it, and by 5 in the others."""
    rows = np.zeros((count, 1, classes))
    for index, row in enumerate(rows):
        winner = index % (classes - 1)
        row[0, winner] = 9
        row[0, -1] = 8.99 if index < changed else 4
    return rows


def nudged(net, x, classes=10):
    return net.Add(x, 0.02 * np.eye(classes)[-1])


def labeller(form, change):
    def body(net, x):
        label = net.ArgMax(change(net, x), axis=1, keepdims=0)
        if form == "string":
            return net.Cast(label, to=onnx.TensorProto.STRING)
        # The offset gives labels that are floats a high SQNR, however wrong they are.
        return net.Add(net.Cast(label, to=nets.FLOAT), 100.0) if form == "float" else label

    return passing_on([1, 10], body)


@pytest.mark.parametrize("form", ["int", "float", "string", "logits"])
@pytest.mark.parametrize(("changed", "is_ruined"), [(30, True), (21, True), (19, False), (2, False)])
def test_a_model_that_changes_most_answers_is_ruined(form, changed, is_ruined):
    if form == "logits":
        models = passing_on([1, 10]), passing_on([1, 10], nudged)
    else:
        models = labeller(form, lambda net, x: x), labeller(form, nudged)
    report = report_of(*models, with_leads(changed), min_agreement=10)
    assert bool(report["ruined"]) == is_ruined
    assert report["gates"][0]["value"] == pytest.approx(100 - 100 * changed / 40)


def test_pixels_that_move_by_one_level_are_no_changed_answers():
    def picture(offset):
        return passing_on([1, 300], lambda net, x: net.Cast(net.Add(x, offset), to=onnx.TensorProto.UINT8))

    report = report_of(picture(0.0), picture(0.9), np.random.default_rng(0).uniform(0, 250, (4, 1, 300)))
    assert report["check"]["outputs"][0]["match_percent"] < 20
    assert report["ruined"] == []


@pytest.mark.parametrize(("tied", "is_ruined"), [("all", True), ("the eight", False), ("none", False)])
def test_a_quick_check_reads_on_while_ruin_is_in_doubt(cli, tied, is_ruined):
    # Rounding makes the first two columns of weights equal, and then the first class wins every tie.
    net = nets.Net()
    weights = np.zeros((64, 8))
    weights[:8] = np.eye(8)
    weights[:, 1] = weights[:, 0]
    weights[8, 1] = 1e-4
    onnx.save(model_of(net, net.ArgMax(net.MatMul(net.input("x", [1, 64]), weights), axis=1, out="label")), "m.onnx")
    rows = np.zeros((80, 64), "f")
    rows[:, 8] = 1
    rows[:, 5] = 1
    rows[{"all": np.s_[:], "the eight": np.s_[:: 80 // samples.UNGATED_SAMPLES], "none": np.s_[:0]}[tied], 0] = 2
    np.save("x.npy", rows)
    line = "quantize-static m.onnx -o q.onnx --data x.npy --target qnn --json"
    check = cli(line, code=3 * is_ruined).json["check"]
    assert check["samples"] == check["coverage"]["read"] == (8 if tied == "none" else 32)
    assert check["coverage"]["given"] == 80


def two_heads(change, probabilities=False):
    net = nets.Net()
    x = net.input("x", [1, 10])
    second = change(net, x)
    second = net.Softmax(second, out="colour") if probabilities else net.Identity(second, out="colour")
    return model_of(net, net.Identity(x, out="shape"), second, net.Relu(net.MatMul(x, net.weights(10, 4)), out="box"))


@pytest.mark.parametrize("probabilities", [False, True])
def test_agreement_and_kl_are_those_of_the_worst_head(probabilities):
    right = two_heads(lambda net, x: x, probabilities)
    wrong = two_heads(lambda net, x: net.Add(x, 2 * np.eye(10)[-1]), probabilities)
    report = report_of(right, wrong, with_leads(10) - 3, min_agreement=99, max_kl=0.001)
    assert [(each["passed"], each["subject"]) for each in report["gates"]] == [(False, "colour")] * 2
    check = report["check"]
    assert [(each["output"], each["percent"]) for each in check["heads"]] == [("shape", 100), ("colour", 75)]
    assert check["agreement"]["percent"] == 75
    assert check["without_agreement"] == ["box"]


@pytest.mark.parametrize(("columns", "lost", "is_ruined"), [(5, 1, True), (84, 80, True), (84, 1, False)])
def test_lost_columns_are_ruin_unless_they_are_a_few_features_of_many(columns, lost, is_ruined):
    is_lost = np.arange(columns) >= columns - lost
    arrays = np.random.default_rng(0).standard_normal((4, 1, 30, columns)) * np.where(is_lost, 1, 300)
    wrong = passing_on([1, 30, columns], lambda net, x: net.Mul(x, 1.0 - is_lost))
    report = report_of(passing_on([1, 30, columns]), wrong, arrays, task="none")
    assert report["check"]["sqnr_db"] > 30
    assert bool(report["ruined"]) == is_ruined


def test_scores_may_follow_an_output_of_labels():
    def model(change):
        net = nets.Net()
        scores = change(net, net.input("x", [1, 10]))
        return model_of(net, net.ArgMax(scores, axis=1, out="label"), net.Softmax(scores, out="probabilities"))

    report = report_of(model(lambda net, x: x), model(nudged), with_leads(4), min_agreement=80, max_kl=1)
    assert report["gates"][0]["value"] == 90 and report["gates"][1]["passed"]


def keypoints(change, form, k=32):
    """It ranks 100 points. Each has a score, a position and a descriptor of `k` values."""
    net = nets.Net()
    x = change(net, net.input("x", [2, 100, k + 1]))
    scores, places = net.TopK(net.Gather(x, 0, axis=2), [k], outputs=2, out="scores")
    rows = net.GatherND(net.Slice(x, [1], [k + 1], [2]), net.Unsqueeze(places, [2]), batch_dims=1)
    descriptors = net.Transpose(rows, perm=[0, 2, 1] if form == "turned" else [0, 1, 2], out="descriptors")
    if form == "no index":
        return model_of(net, scores, descriptors)
    position = net.Cast(places, to=nets.FLOAT) if form == "turned" else places
    return model_of(net, scores, net.Identity(position, out="position"), descriptors)


@pytest.mark.parametrize("form", ["index", "turned", "no index"])
def test_ranked_rows_are_matched_before_they_are_compared(form):
    rng = np.random.default_rng(0)
    arrays = rng.standard_normal((3, 2, 100, 33))
    noise = 0.05 * rng.standard_normal((2, 100, 33))
    right = keypoints(lambda net, x: x, form)
    report = report_of(right, keypoints(lambda net, x: net.Add(x, noise), form), arrays, min_agreement=90)
    best = [np.argsort(-each[..., 0])[..., :32].reshape(-1, 32) for each in (arrays, arrays + noise)]
    kept = np.mean([np.isin(before, after) for before, after in zip(*best, strict=True)])
    assert np.mean(best[0] == best[1]) < 0.6
    descriptors = report["check"]["outputs"][-1]
    assert descriptors["kept_rows_percent"] == pytest.approx(100 * kept, abs=0.6)
    assert descriptors["sqnr_db"] == pytest.approx(26, abs=0.5)
    assert report["ruined"] == [] and report["gates"][0]["passed"]
    for damage in (np.r_[-1.0, np.ones(32)], np.r_[1.0, -np.ones(32)]):
        wrong = keypoints(lambda net, x, damage=damage: net.Mul(x, damage), form)
        assert report_of(right, wrong, arrays)["ruined"]


def test_ranked_rows_are_matched_in_each_recorded_call(cli):
    def model(noise):
        net = nets.Net()
        later = net.Add(net.Mul(net.input("state", [100]), 0.5), net.input("x", [100]), out="later")
        return model_of(net, *net.TopK(net.Add(later, noise), [40], outputs=2, out="best"), later)

    rng = np.random.default_rng(0)
    onnx.save(model(0.0), "m.onnx")
    onnx.save(model(0.1 * rng.standard_normal(100)), "q.onnx")
    with quantkit.record("run"):
        session, state = ort.InferenceSession("m.onnx"), np.zeros(100, "f")
        for _ in range(5):
            state = session.run(None, {"x": rng.standard_normal(100, "f"), "state": state})[-1]
    report = cli("compare m.onnx q.onnx --data run --min-agreement 90 --json").json
    assert report["gates"][0]["value"] < 100


def test_the_choice_of_experts_does_not_reorder_their_sum():
    def model(order):
        net = nets.Net()
        x = net.input("x", [1, 6, 2])
        _, chosen = net.TopK(net.ReduceMax(x, axes=[2], keepdims=0), [2], outputs=2)
        total = net.ReduceSum(net.GatherND(x, net.Unsqueeze(chosen, [2]), batch_dims=1), [1], keepdims=0)
        return model_of(net, net.Gather(total, order, axis=1, out="y"))

    arrays = np.random.default_rng(0).standard_normal((20, 1, 6, 2)) * [1, -1] + [1, -1]
    assert report_of(model([0, 1]), model([1, 0]), arrays)["ruined"]


def anchors(count, classes, with_boxes, input_shape):
    rng = np.random.default_rng(0)
    scores = np.eye(classes)[np.where(rng.random(count) < 0.1, rng.integers(classes, size=count), 0)]
    net = nets.Net()
    zero = net.Mul(net.ReduceMean(net.input("x", input_shape), keepdims=0), 0.0)
    outputs = [net.Add(zero, scores[None], out="scores"), net.Add(zero, 9 * rng.random((1, count, 4)), out="boxes")]
    return model_of(net, *outputs[: 1 + with_boxes])


@pytest.mark.parametrize(
    ("classes", "with_boxes", "shape", "task"),
    [
        (2, True, [1, 3, 32, 32], "none"),
        (2, False, [1, 3, 32, 320], "none"),
        (21, True, [1, 3, 320, 320], "none"),
        (21, False, [1, 3, 32, 32], "none"),
        (21, False, [1, 3, 32, 320], "ctc"),
    ],
)
def test_anchors_are_no_text(classes, with_boxes, shape, task):
    model = anchors(80, classes, with_boxes, shape)
    assert report_of(model, model, np.zeros((2, *shape)))["check"]["task"] == task


@pytest.mark.parametrize("means", [[1, 9, -2], [170, 70, 35], [2700, 2700, 20]])
def test_a_regressor_is_no_classifier(means):
    model = passing_on([1, 3])
    arrays = means * (1 + 0.1 * np.random.default_rng(0).standard_normal((20, 1, 3)))
    assert report_of(model, model, arrays)["check"]["task"] == "none"


def test_a_classifier_is_found_though_its_first_samples_are_of_one_class():
    model = passing_on([1, 2])
    arrays = np.tile([[[3.0, -3]]], (8, 1, 1))
    arrays[7] *= -1
    assert report_of(model, model, arrays)["check"]["task"] == "classify"


def test_measurements_have_no_top_class_to_gate():
    model = passing_on([1, 3])
    with pytest.raises(quantkit.UsageError, match="--min-agreement needs a task"):
        report_of(model, model, [[[170.5, 70.5, 35.5]]] * 20, min_agreement=99)

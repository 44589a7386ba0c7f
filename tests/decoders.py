"""Small generative models, laid out as Optimum exports them."""

import json

import nets
import numpy as np
import onnx
from nets import BOOL, INT64, Net, info

WORDS = [f"w{index}" for index in range(64)]


class Decoder:
    """Blocks of RMSNorm, attention and a gated MLP, with a few loud channels and a head that copies the table."""

    def __init__(self, width=32, blocks=2, vocabulary=64, seed=0):
        self.width, self.blocks, self.vocabulary, self.seed = width, blocks, vocabulary, seed
        self.shared = Net(prefix="weight.")
        self._names = {}

    def weight(self, name, *shape, turned=False):
        if (name, turned) not in self._names:
            rng = np.random.default_rng([self.seed, *name.encode()])
            array = rng.standard_normal(shape, "f") / np.float32(np.sqrt(shape[-1] if name == "table" else shape[0]))
            self._names[name, turned] = self.shared.constant(array.T if turned else array)
        return self._names[name, turned]

    def norm(self, net, x):
        size = net.Sqrt(net.Add(net.ReduceMean(net.Mul(x, x), axes=[-1]), 1e-6))
        return net.Mul(np.where(np.arange(self.width) % 16 == 3, 6.0, 0.7), net.Div(x, size))

    def project(self, net, x, name, inputs=1, outputs=1):
        return net.MatMul(x, self.weight(name, inputs * self.width, outputs * self.width))

    def attend(self, net, x, name, source, cache, outputs, mask=None):
        """`cache` is the prefix of the past inputs, or None. With no `source`, the cache holds all there is."""
        pair = []
        for part in ("key", "value"):
            pieces = [f"{cache}.{part}"] if cache else []
            pieces += [net.Unsqueeze(self.project(net, source, f"{name}.{part}"), [1])] if source else []
            outputs[f"present.{name}.{part}"] = net.Concat(*pieces, axis=2)
            pair.append(net.Squeeze(outputs[f"present.{name}.{part}"], [1]))
        scores = net.Mul(
            net.MatMul(self.project(net, x, f"{name}.query"), net.Transpose(pair[0], perm=[0, 2, 1])), 1 / self.width
        )
        weights = net.Softmax(net.Add(scores, mask) if mask else scores)
        return self.project(net, net.MatMul(weights, pair[1]), f"{name}.out")

    def body(self, net, cached, crossed):
        x, outputs = net.Gather(self.weight("table", self.vocabulary, self.width), "input_ids"), {}
        places = net.CumSum(net.Cast("attention_mask", to=nets.FLOAT), 1)
        mine = net.Unsqueeze(net.Slice(places, net.Neg(net.Shape("input_ids", start=1)), [1 << 30], [1]), [2])
        mask = net.Where(net.Greater(net.Unsqueeze(places, [1]), mine), -1e9, 0.0)
        for block in range(self.blocks):
            name, normed = f"{block}.decoder" if crossed else str(block), self.norm(net, x)
            x = net.Add(x, self.attend(net, normed, name, normed, cached and f"past_key_values.{name}", outputs, mask))
            if crossed:
                name, source = f"{block}.encoder", None if cached else "encoder_hidden_states"
                x = net.Add(
                    x, self.attend(net, self.norm(net, x), name, source, cached and f"past_key_values.{name}", outputs)
                )
            normed = self.norm(net, x)
            gate, up = (self.project(net, normed, f"{block}.{each}", 1, 3) for each in ("gate", "up"))
            x = net.Add(x, self.project(net, net.Mul(net.Mul(gate, net.Sigmoid(gate)), up), f"{block}.down", 3, 1))
        return {
            "logits": net.MatMul(self.norm(net, x), self.weight("table", self.vocabulary, self.width, turned=True))
        } | outputs

    def model(self, cached=True, crossed=False, merged=False):
        net = Net()
        net.input("input_ids", ["batch", "sequence"], INT64)
        net.input("attention_mask", ["batch", "past + sequence"], INT64)
        if crossed and (merged or not cached):
            net.input("encoder_hidden_states", ["batch", "source", self.width])
        if merged:
            branches = {}
            for side, uses_cache in (("then_branch", True), ("else_branch", False)):
                inner = Net(prefix=side)
                outputs = self.body(inner, uses_cache, crossed)
                branches[side] = inner.graph(*outputs.values())
            results = net.If(net.input("use_cache_branch", [1], BOOL), outputs=len(outputs), **branches)
            outputs = dict(zip(outputs, results, strict=True))
        else:
            outputs = self.body(net, cached, crossed)
        for name in list(outputs)[1:] if cached else ():
            length = "source_length" if "encoder" in name else "past"
            net.input(name.replace("present", "past_key_values"), ["batch", 1, length, self.width])
        for name, value in outputs.items():
            net.Identity(value, out=name)
        # Shape inference would serialise the weights, which a large model cannot afford.
        graph = net.graph(
            info("logits", ["batch", "sequence", self.vocabulary]),
            *(info(name, [None] * 4) for name in list(outputs)[1:]),
        )
        model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 17)], ir_version=9)
        for tensor in self.shared.constants:
            model.graph.initializer.add().CopyFrom(tensor)
        return model

    def encoder(self):
        net = Net(5)
        features = net.Transpose(net.input("input_features", ["batch", 16, 100]), perm=[0, 2, 1])
        return net.model(net.linear(net.Tanh(net.linear(features, 16, 64)), 64, self.width, out="last_hidden_state"))


def save_configs(folder, **config):
    folder.mkdir(parents=True, exist_ok=True)
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "w0"}
    tokenizer = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"}, "model": model}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "config.json").write_text(
        json.dumps({"vocab_size": 64, "eos_token_id": 2, "max_position_embeddings": 32} | config)
    )


def save_texts(path, count=24, words=24):
    rng = np.random.default_rng(0)
    path.write_text("".join(f"{' '.join(rng.choice(WORDS, words))}\n" for _ in range(count)))


def save_language_model(folder, **sizes):
    save_configs(folder)
    onnx.save(Decoder(**sizes).model(), folder / "model.onnx")
    save_texts(folder.parent / "texts.txt")


def save_speech_model(folder):
    import soundfile

    save_configs(folder, decoder_start_token_id=1, max_position_embeddings=12)
    features = {"feature_extractor_type": "WhisperFeatureExtractor", "feature_size": 16, "chunk_length": 1}
    (folder / "preprocessor_config.json").write_text(json.dumps(features | {"sampling_rate": 16000}))
    forms = {
        "decoder_model": {"cached": False},
        "decoder_with_past_model": {},
        "decoder_model_merged": {"merged": True},
    }
    for name, form in forms.items():
        onnx.save(Decoder(blocks=1).model(crossed=True, **form), folder / f"{name}.onnx")
    onnx.save(Decoder().encoder(), folder / "encoder_model.onnx")
    (folder.parent / "clips").mkdir()
    for index in range(10):
        soundfile.write(
            folder.parent / "clips" / f"{index}.wav", np.sin(np.arange(9000) ** 1.3 * (index + 1) / 300), 11025
        )

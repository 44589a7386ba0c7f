"""A decoder with heads, rotary embeddings and a cache, in the ways that exporters spell them."""

from dataclasses import dataclass

import numpy as np
import onnx
from decoders import save_configs
from nets import BOOL, FLOAT, INT64, Net, info


@dataclass
class Llama:
    width: int = 64
    blocks: int = 2
    heads: int = 4
    kv_heads: int = 2
    hidden: int = 96
    vocabulary: int = 64
    # "half", "interleaved" or None, and the share of a head that it turns.
    rope: str | None = "half"
    turned: float = 1.0
    # One product for Q, K and V: None, "stacked", or "by head" as NeoX has it.
    packed: str | None = None
    cap: float = 0.0
    # For the odd blocks.
    window: int | None = None
    # How many of its first tokens a text shows to all the others, as a prefix language model does.
    prefix: int = 0
    # "added", "guarded" as SDPA is exported, or "filled" as the first GPT-2 had it.
    mask: str = "added"
    gelu: bool = False
    # A cache that drops all but this many tokens.
    forgets_after: int | None = None
    dtype: str = "float32"
    # Whether the cached keys are put out through a Cast to their own type, as GPT-J's and GPT-Neo's are.
    casts_keys: bool = False
    # Whether the tables are scaled functions of `concat(angles, angles)`, as transformers writes them.
    doubles_angles: bool = False

    @property
    def size(self):
        return self.width // self.heads

    def weights(self, net, rows, columns):
        return net.constant((net.rng.standard_normal((rows, columns), "f") / np.sqrt(rows)).astype(self.dtype))

    def number(self, value):
        return np.array(value, self.dtype)

    def norm(self, net, x):
        wide = net.Cast(x, to=FLOAT)
        size = net.Sqrt(net.Add(net.ReduceMean(net.Pow(wide, 2.0), [-1]), 1e-5))
        normed = net.Cast(net.Mul(wide, net.Div(1.0, size)), to=self.kind)
        return net.Mul(net.rng.uniform(0.5, 1.5, self.width).astype(self.dtype), normed)

    @property
    def kind(self):
        return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(self.dtype))

    def in_heads(self, net, x, size):
        shape = net.Concat(net.Shape(x, end=2), [-1, size], axis=0)
        return net.Transpose(net.Reshape(x, shape), perm=[0, 2, 1, 3])

    def projections(self, net, x):
        widths = [self.width, *[self.kv_heads * self.size] * 2]
        if not self.packed:
            return [
                self.in_heads(net, net.MatMul(x, self.weights(net, self.width, each)), self.size) for each in widths
            ]
        whole = net.Add(
            net.MatMul(x, self.weights(net, self.width, sum(widths))), self.number(net.weights(sum(widths)))
        )
        if self.packed == "by head":
            return net.Split(self.in_heads(net, whole, 3 * self.size), [self.size] * 3, axis=-1, outputs=3)
        return [self.in_heads(net, each, self.size) for each in net.Split(whole, widths, axis=-1, outputs=3)]

    def tables(self, net):
        pairs = int(self.size * self.turned) // 2
        new_axes = [2] if self.doubles_angles else [1, 3]
        angles = net.Mul(net.Cast(net.Unsqueeze("position_ids", new_axes), to=FLOAT), 0.3 ** np.arange(pairs))
        if self.doubles_angles:
            doubled = net.Concat(angles, angles, axis=-1)
            return [net.Unsqueeze(net.Mul(net.op(each, doubled), 1.1), [1]) for each in ("Cos", "Sin")]
        order = np.tile(np.arange(pairs), 2) if self.rope == "half" else np.repeat(np.arange(pairs), 2)
        return [net.Cast(net.op(each, net.Gather(angles, order, axis=-1)), to=self.kind) for each in ("Cos", "Sin")]

    def rotated(self, net, x, cos, sin):
        width = int(self.size * self.turned)
        own = net.Slice(x, [0], [width], [-1]) if width < self.size else x
        if self.rope == "half":
            first, second = net.Split(own, [width // 2] * 2, axis=-1, outputs=2)
            partners = net.Concat(net.Neg(second), first, axis=-1)
        else:
            first, second = (net.Unsqueeze(net.Slice(own, [start], [width], [-1], [2]), [-1]) for start in (0, 1))
            partners = net.Reshape(net.Concat(net.Neg(second), first, axis=-1), [0, 0, 0, -1])
        own = net.Add(net.Mul(own, cos), net.Mul(partners, sin))
        return net.Concat(own, net.Slice(x, [width], [self.size], [-1]), axis=-1) if width < self.size else own

    def repeated(self, net, x):
        if self.kv_heads == self.heads:
            return x
        wide = net.Expand(net.Unsqueeze(x, [2]), [1, 1, self.heads // self.kv_heads, 1, 1])
        return net.Reshape(wide, net.Concat(net.Shape(x, end=1), [self.heads], net.Shape(x, start=2), axis=0))

    def allowed(self, net, window):
        total, new = (net.Squeeze(net.Shape(each, start=1)) for each in ("attention_mask", "input_ids"))
        ahead = net.Sub(net.Unsqueeze(net.Range(net.Sub(total, new), total, 1), [1]), net.Range(0, total, 1))
        near = net.And(net.GreaterOrEqual(ahead, 0), net.Less(ahead, window or 1 << 30))
        if self.prefix:
            near = net.Or(near, net.Less(net.Range(0, total, 1), self.prefix))
        return net.And(near, net.Cast(net.Unsqueeze("attention_mask", [1, 2]), to=BOOL))

    def attend(self, net, x, block, tables, allowed):
        queries, keys, values = self.projections(net, x)
        if self.rope:
            queries, keys = (self.rotated(net, each, *tables) for each in (queries, keys))
        whole = []
        for part, new in (("key", keys), ("value", values)):
            name = f"present.{block}.{part}"
            if self.casts_keys and part == "key":
                whole.append(net.Cast(net.Concat(f"past_key_values.{block}.key", new, axis=2), to=self.kind, out=name))
                continue
            whole.append(
                net.Concat(f"past_key_values.{block}.{part}", new, axis=2, out=None if self.forgets_after else name)
            )
            if self.forgets_after:
                net.Slice(whole[-1], [-self.forgets_after], [1 << 30], [2], out=name)
        keys, values = (self.repeated(net, each) for each in whole)
        root = self.number(self.size**-0.25)
        scores = net.MatMul(net.Mul(queries, root), net.Mul(net.Transpose(keys, perm=[0, 1, 3, 2]), root))
        if self.cap:
            scores = net.Mul(net.Tanh(net.Div(scores, self.number(self.cap))), self.number(self.cap))
        allowed = net.Slice(allowed, net.Neg(net.Shape(keys, start=2, end=3)), [1 << 30], [3])
        lowest = self.number(-np.inf if self.mask == "guarded" else np.finfo(self.dtype).min)
        if self.mask == "filled":
            shares = net.Softmax(net.Where(allowed, scores, lowest))
        else:
            shares = net.Softmax(net.Add(scores, net.Where(allowed, self.number(0), lowest)))
        if self.mask == "guarded":
            shares = net.Where(net.IsNaN(shares), self.number(0), shares)
        context = net.Transpose(net.MatMul(shares, values), perm=[0, 2, 1, 3])
        joined = net.Reshape(context, net.Concat(net.Shape(x, end=2), [-1], axis=0))
        return net.MatMul(joined, self.weights(net, self.width, self.width))

    def activated(self, net, x):
        if not self.gelu:
            return net.Mul(x, net.Sigmoid(x))
        inner = net.Mul(net.Add(x, net.Mul(net.Pow(x, 3.0), 0.044715)), 0.7978846)
        return net.Mul(net.Mul(x, 0.5), net.Add(net.Tanh(inner), 1.0))

    def model(self):
        net = Net()
        net.input("input_ids", ["batch", "sequence"], INT64)
        net.input("attention_mask", ["batch", "past + sequence"], INT64)
        net.input("position_ids", ["batch", "sequence"], INT64)
        caches = [f"{block}.{part}" for block in range(self.blocks) for part in ("key", "value")]
        for name in caches:
            net.input(f"past_key_values.{name}", ["batch", self.kv_heads, "past", self.size], self.kind)
        x = net.Gather(self.number(net.weights(self.vocabulary, self.width, fan_in=1)), "input_ids")
        tables = self.rope and self.tables(net)
        masks = [self.allowed(net, window) for window in (None, self.window)]
        for block in range(self.blocks):
            x = net.Add(x, self.attend(net, self.norm(net, x), block, tables, masks[block % 2]))
            normed = self.norm(net, x)
            gate, up = (net.MatMul(normed, self.weights(net, self.width, self.hidden)) for _ in range(2))
            x = net.Add(
                x, net.MatMul(net.Mul(self.activated(net, gate), up), self.weights(net, self.hidden, self.width))
            )
        net.MatMul(self.norm(net, x), self.weights(net, self.width, self.vocabulary), out="logits")
        outputs = [info(f"present.{name}", ["batch", self.kv_heads, "total", self.size], self.kind) for name in caches]
        graph = onnx.helper.make_graph(
            net.nodes,
            "decoder",
            net.inputs,
            [info("logits", ["batch", "sequence", self.vocabulary], self.kind), *outputs],
        )
        model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 18)], ir_version=9)
        # One at a time, since a large model's weights do not fit one message's copy.
        while net.constants:
            model.graph.initializer.add().CopyFrom(net.constants.pop())
        return model

    def save(self, folder, **settings):
        sizes = {"hidden_size": self.width, "num_attention_heads": self.heads, "num_key_value_heads": self.kv_heads}
        sizes |= {"vocab_size": self.vocabulary, "num_hidden_layers": self.blocks, "max_position_embeddings": 256}
        save_configs(folder, model_type="llama", sliding_window=self.window, bos_token_id=1, **sizes)
        onnx.save(self.model(), folder / "model.onnx", **settings)
        return folder


def logits_of(session, pads, calls):
    """As callers run it: rows that are padded on the left, with this many tokens in each call. Pads are left out."""
    ids = np.random.default_rng(0).integers(64, size=(len(pads), sum(calls)))
    mask = np.int64(np.arange(sum(calls)) >= np.array(pads)[:, None])
    cache = {
        each.name: np.zeros((len(pads), each.shape[1], 0, each.shape[3]), "e" if "16" in each.type else "f")
        for each in session.get_inputs()[3:]
    }
    results = []
    for stop, count in zip(np.cumsum(calls), calls, strict=True):
        now = np.s_[:, stop - count : stop]
        feed = {
            "input_ids": ids[now],
            "attention_mask": mask[:, :stop],
            "position_ids": (mask.cumsum(1) - 1).clip(0)[now],
        }
        logits, *present = session.run(None, feed | cache)
        cache = dict(zip(cache, present, strict=True))
        results.append(logits)
    return np.concatenate(results, 1)[mask > 0].astype(np.float64)

"""One attention layer between its projections, in any mix of the forms that exporters write."""

from dataclasses import dataclass

import numpy as np
from nets import BOOL, FLOAT, INT64, Net

LOWEST = float(np.finfo("f").min)
WIDTH = 24


@dataclass(frozen=True)
class AttentionBlock:
    heads: int = 2
    # How many query heads share a head of keys.
    group: int = 1
    head_size: int = 8
    # Whether the keys and values come from a second input, with a length of its own.
    crosses: bool = False
    # Whether the two inputs call their batch by one name.
    shares_batch_name: bool = True
    # Whether the batch and the heads are on one axis for the products.
    merges_heads: bool = False
    # None, "added" or "filled".
    padding: str | None = "added"
    causal: str | None = None
    hidden_value: float = LOWEST
    # Whether rows of NaN are set to zero, as PyTorch's SDPA is exported.
    guarded: bool = False
    biases_each_head: bool = False
    cap: float = 0.0
    # "scores", "queries", "after the masks", or "by length" for a scale that grows on long inputs.
    scaled: str = "scores"
    # The queries are padded to a multiple of this.
    chunk: int | None = None
    # Whether the scores get a bias that is computed from the tokens, as in DeBERTa and WavLM.
    gates_a_bias: bool = False
    # The layout of the projections: "batch first", "tokens first", or "channels first" for convolutions.
    layout: str = "batch first"
    # Whether each head's channels are normalised once the heads are in front of the tokens, as in Gemma 3.
    normalises_heads: bool = False
    # Whether the result's heads are joined with as many from another branch, as in ConvBERT.
    joins_other_heads: bool = False

    def model(self):
        net = Net()
        x = net.input("x", ["batch", "queries", WIDTH])
        other_batch = "batch" if self.shares_batch_name else "other"
        memory = net.input("memory", [other_batch, "keys", WIDTH]) if self.crosses else x
        if self.padding:
            net.input("mask", ["batch", "keys" if self.crosses else "queries"], INT64)
        if self.chunk:
            missing = net.Mod(net.Neg(net.Shape(x, start=1, end=2)), [self.chunk])
            x = net.Pad(x, net.Concat([0, 0, 0, 0], missing, [0], axis=0))
        queries = self.in_heads(net, x, self.heads * self.group, 1)
        keys, values = (self.in_heads(net, memory, self.heads, self.group) for _ in range(2))
        if self.scaled == "queries":
            queries = net.Mul(queries, self.head_size**-0.5)
        swap = [0, 2, 1] if self.merges_heads else [0, 1, 3, 2]
        scores = net.MatMul(queries, net.Transpose(keys, perm=swap))
        scores = self.with_scale(net, scores, memory)
        if self.gates_a_bias:
            gate = net.Tanh(net.ReduceMean(queries, axes=[-1]))
            places = net.ReduceMax(net.Transpose(keys, perm=swap), axes=[-2])
            scores = net.Add(scores, net.Mul(gate, net.Tanh(places)))
        scores = self.masked(net, scores, x, memory)
        weights = net.Softmax(net.Div(scores, self.head_size**0.5) if self.scaled == "after the masks" else scores)
        if self.guarded:
            weights = net.Where(net.IsNaN(weights), 0.0, weights)
        context = net.MatMul(weights, values)
        if self.merges_heads:
            context = net.Reshape(context, self.shape(net, x, self.heads * self.group, x, self.head_size))
        width = self.heads * self.group * self.head_size
        if self.joins_other_heads:
            context = net.Concat(self.in_heads(net, x, self.heads * self.group, 1), context, axis=1)
            width *= 2
        if self.layout == "channels first":
            joined = net.Reshape(net.Transpose(context, perm=[0, 1, 3, 2]), [0, width, -1])
            return net.model(net.conv(joined, width, WIDTH, size=1, rank=1))
        order = [2, 0, 1, 3] if self.layout == "tokens first" else [0, 2, 1, 3]
        by_token = net.Transpose(context, perm=order)
        joined = net.Reshape(by_token, net.Concat(net.Shape(by_token, end=2), [-1], axis=0))
        return net.model(net.linear(joined, width, WIDTH))

    def shape(self, net, batch_of, heads, *lengths):
        sizes = [[each] if isinstance(each, int) else net.Shape(each, start=1, end=2) for each in lengths]
        return net.Concat(net.Shape(batch_of, end=1), [heads], *sizes, axis=0)

    def in_heads(self, net, x, heads, repeats):
        if self.layout == "channels first":
            projected = net.conv(net.Transpose(x, perm=[0, 2, 1]), WIDTH, heads * self.head_size, rank=1)
            result = net.Transpose(net.Reshape(projected, [0, heads, self.head_size, -1]), perm=[0, 1, 3, 2])
        else:
            tokens = net.Transpose(x, perm=[1, 0, 2]) if self.layout == "tokens first" else x
            projected = net.linear(tokens, WIDTH, heads * self.head_size)
            by_token = net.Reshape(projected, net.Concat(net.Shape(tokens, end=2), [-1, self.head_size], axis=0))
            result = net.Transpose(by_token, perm=[1, 2, 0, 3] if self.layout == "tokens first" else [0, 2, 1, 3])
        if self.normalises_heads:
            result = net.LayerNormalization(result, *net.rng.uniform(0.5, 1.5, (2, self.head_size)))
        if repeats > 1:
            repeated = net.Expand(net.Unsqueeze(result, [2]), [1, 1, repeats, 1, 1])
            result = net.Reshape(repeated, self.shape(net, x, heads * repeats, x, self.head_size))
        return self.merged(net, result)

    def merged(self, net, x):
        return net.Reshape(x, net.Concat([-1], net.Shape(x, start=2), axis=0)) if self.merges_heads else x

    def with_scale(self, net, scores, memory):
        if self.scaled in ("scores", "by length"):
            scores = net.Div(scores, self.head_size**0.5)
        if self.scaled == "by length":
            length = net.Cast(net.Shape(memory, start=1, end=2), to=FLOAT)
            scores = net.Mul(scores, net.Max(net.Div(net.Log(length), np.log(5000)), 1.0))
        return net.Mul(net.Tanh(net.Div(scores, self.cap)), self.cap) if self.cap else scores

    def masked(self, net, scores, x, memory):
        rows, columns = (net.Range(0, net.Squeeze(net.Shape(each, start=1, end=2)), 1) for each in (x, memory))
        distances = net.Sub(net.Unsqueeze(rows, [1]), columns)
        whole = self.shape(net, x, self.heads * self.group, x, memory)

        def fitted(mask):
            return self.merged(net, net.Expand(mask, whole)) if self.merges_heads else mask

        def hide(scores, allowed, way):
            if way == "filled":
                return net.Where(allowed, scores, self.hidden_value)
            return net.Add(scores, net.Where(allowed, 0.0, self.hidden_value))

        if self.biases_each_head:
            slopes = -net.rng.uniform(0.01, 0.2, (self.heads * self.group, 1, 1))
            scores = net.Add(fitted(net.Mul(net.Cast(net.Abs(distances), to=FLOAT), slopes)), scores)
        if self.causal:
            scores = hide(scores, net.GreaterOrEqual(distances, 0), self.causal)
        if self.padding:
            scores = hide(scores, fitted(net.Cast(net.Unsqueeze("mask", [1, 2]), to=BOOL)), self.padding)
        return scores

    def feed(self, batch, queries, keys, seed=0):
        """The first text is padded on the left, the second is empty, and any others have random holes."""
        rng = np.random.default_rng(seed)
        keys = keys if self.crosses else queries
        feed = {"x": rng.standard_normal((batch, queries, WIDTH), "f")}
        if self.crosses:
            feed["memory"] = rng.standard_normal((batch, keys, WIDTH), "f")
        if self.padding:
            feed["mask"] = rng.integers(0, 2, (batch, keys))
            feed["mask"][0] = np.arange(keys) >= keys // 2
            feed["mask"][1:2] = 0
        return feed

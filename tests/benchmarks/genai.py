"""Folders in ONNX Runtime GenAI itself: how fast each decodes, and its KL from the first. Prints Markdown.

Name the builder's float32 folder first, and the peer second.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
import onnxruntime_genai as genai
from processes import header, row

PROMPT, DECODED, TURNS = 128, 32, 5


def opened(folder):
    config = genai.Config(str(folder))
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": 1}}}}))
    return genai.Model(config)


def after(model, tokens):
    settings = genai.GeneratorParams(model)
    settings.set_search_options(max_length=2 * PROMPT, min_length=2 * PROMPT, do_sample=False)
    generator = genai.Generator(model, settings)
    generator.append_tokens(tokens)
    return generator


def log_probabilities(model, tokens):
    logits = after(model, tokens).get_output("logits")[0]
    logits -= logits.max(1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(1, keepdims=True))


def decoding_seconds(model, tokens):
    generator = after(model, tokens)
    start = time.process_time()
    for _ in range(DECODED):
        generator.generate_next_token()
    return time.process_time() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path, help="a text on each line")
    parser.add_argument("folders", type=Path, nargs="+")
    asked = parser.parse_args()
    exact, *models = map(opened, asked.folders)
    texts = [genai.Tokenizer(exact).encode(line)[:PROMPT] for line in asked.texts.read_text().splitlines()]
    divergences = [[] for _ in models]
    for tokens in texts:
        expected = log_probabilities(exact, tokens)
        for model, own in zip(models, divergences, strict=True):
            own.extend((np.exp(expected) * (expected - log_probabilities(model, tokens))).sum(1))
    seconds = np.array([[decoding_seconds(model, max(texts, key=len)) for model in models] for _ in range(TURNS)])
    header("Folder", "KL", "Decoding speed over the peer's")
    for folder, own, pace in zip(asked.folders[1:], divergences, np.median(seconds[:, :1] / seconds, 0), strict=True):
        row(folder.name, f"{np.mean(own):.3f}", f"{pace:.2f}")

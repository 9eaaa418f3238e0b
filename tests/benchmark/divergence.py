"""KL divergence from a reference file, in llama.cpp: `python -m tests.benchmark.divergence BF16.gguf OTHER.gguf...`."""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import llama_cpp
import numpy as np
import torch

from tests.support.runtime import runtime_logits

PASSAGE = 256  # tokens


def passages(path, count):
    """The openings of the topics in Python's language reference, which every installation has."""
    model = llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
    texts = dict.fromkeys(" ".join(topics[name].split())[: 10 * PASSAGE] for name in sorted(topics))
    tokenised = (model.tokenize(text.encode()) for text in texts)
    return [ids[:PASSAGE] for ids in tokenised if len(ids) >= PASSAGE][:count]


def log_probabilities(path, ids):
    return torch.from_numpy(runtime_logits(path, ids)).log_softmax(-1)


def divergence(reference, other):
    return (reference.exp() * (reference - other)).sum(-1).mean().item()


def with_error(values):
    """The mean and its standard error. Passages are independent, as the tokens in one are not."""
    return f"{np.mean(values):.4f} ± {np.std(values, ddof=1) / len(values) ** 0.5:.4f}"


def table(paths, results):
    yield "| File | MB | KL divergence | Minus the first |"
    yield "|---|---:|---:|---:|"
    for path, values in zip(paths, np.array(results), strict=True):
        size = path.stat().st_size / 1e6
        yield f"| {path.name} | {size:.1f} | {with_error(values)} | {with_error(values - results[0])} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reference", type=Path)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--passages", type=int, default=24)
    options = parser.parse_args()
    results = [[] for _ in options.files]
    for ids in passages(options.reference, options.passages):
        reference = log_probabilities(options.reference, ids)
        for values, path in zip(results, options.files, strict=True):
            values.append(divergence(reference, log_probabilities(path, ids)))
    print(*table(options.files, results), sep="\n")


if __name__ == "__main__":
    main()

"""What llama.cpp takes from a name alone, where no GGUF key can say otherwise."""

from collections.abc import Collection

from tokenizer.findings import examples, quote

WHOLE_WORD_NAMES = (
    *("llama-bpe", "llama3", "llama-v3", "falcon3", "falcon-h1", "midm-2.0", "jina-v5-nano", "lfm2", "minicpm5"),
    *("glm4", "glm5", "tekken", "tekken-num3", "pixtral", "youtu", "inkling2", "granite-embed-multi-97m"),
    "nemotron-3.5-embed",
)
"""The names of split rules under which a piece that is itself a token is taken unmerged (`ignore_merges`)."""

OTHER_EFFECTS = {
    **dict.fromkeys(
        ("gemma4", "granite-embed-multi-311m", "mmbert", "sarvam-moe", "domyn-small"),
        "write spaces as \u2581, which a byte-level vocabulary does not",
    ),
    **dict.fromkeys(("jina-v2-de", "jina-v2-es", "jina-v2-code"), "drop the spaces before <mask>"),
}
"""What else the name of a split rule makes llama.cpp do."""

STOPS_BY_NAME = {"flint": ("<|user|>", "<|observation|>")}
"""The texts that end generation only under this name of split rules."""

MARKER_TEXTS = (
    *("<PRE>", "▁<PRE>", "<SUF>", "▁<SUF>", "<MID>", "▁<MID>", "<PAD>", "[PAD]", "<REPO>", "<reponame>"),
    *("<fim-prefix>", "<fim-suffix>", "<fim-middle>", "<fim-pad>", "<fim-repo>"),
    *("<fim_prefix>", "<fim_suffix>", "<fim_middle>", "<fim_pad>"),
)
"""Texts that an ordinary token could have, and that llama.cpp takes for special tokens."""

_PHI3_TOKENS = ("</s>", "<unk>", "<s>", "<|endoftext|>")


def model_name_problem(name: str, tokens: Collection[str]) -> str | None:
    """What goes wrong if a file with these tokens has this `general.name`."""
    lowered = name.lower()
    if "phi-3" in lowered or "phi3" in lowered:
        missing = [text for text in _PHI3_TOKENS if text not in tokens]
        effect = f"fail to load it for want of {examples(missing)}" if missing else "drop spaces after special tokens"
    elif "modern-bert" in lowered and "[MASK]" in tokens:
        effect = "drop the spaces before [MASK]"
    else:
        return None
    return f"the model's name {quote(name)} makes llama.cpp {effect}; choose another with --model-name"

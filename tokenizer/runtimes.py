"""What runtimes do with the split rules that `tokenizer.ggml.pre` names."""

# Each name with the nearest that the runtime has.
LACKING_IN_B9222 = {
    "tekken-num3": "tekken",
    "flint": "deepseek-v3",
    "laguna": "qwen2",
    "inkling2": "gpt-4o",
    "cohere2moe": "tiny_aya",
    "hy_v4": "deepseek-v3",
    "mellum2": "smollm",
}
LACKING_IN_OLLAMA = {
    **LACKING_IN_B9222,
    **dict.fromkeys(("youtu", "tiny_aya", "cohere2moe"), "gpt-4o"),
    **dict.fromkeys(("exaone-moe", "solar-open"), "qwen2"),
}
# The publisher lists no merges, and converters derive different lists that tokenise alike.
WITH_DERIVED_MERGES = ("kimi-k2",)

"""What runtimes do with the split rules that `tokenizer.ggml.pre` names."""

LACKING_IN_B9222 = ("tekken-num3", "flint", "laguna", "inkling2", "cohere2moe", "hy_v4", "mellum2")
LACKING_IN_OLLAMA = (*LACKING_IN_B9222, "youtu", "tiny_aya", "exaone-moe", "solar-open")
# The publisher lists no merges, and converters derive different lists that tokenise alike.
WITH_DERIVED_MERGES = ("kimi-k2",)

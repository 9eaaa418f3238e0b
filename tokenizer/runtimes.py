"""What runtimes do with the split rules that `tokenizer.ggml.pre` names."""

LACKING_IN_B9222 = ("tekken-num3",)
LACKING_IN_OLLAMA = (*LACKING_IN_B9222, "youtu")
# The publisher lists no merges, and converters derive different lists that tokenise alike.
WITH_DERIVED_MERGES = ("kimi-k2",)

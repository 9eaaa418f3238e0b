"""What each recipe's file must hold, worked out with numpy alone.

A function takes the recipe's config and its tensors, and returns the GGUF architecture, keys and tensors.
"""

from tests.families.expected import deepseek, delta, gemma, llama, others, qwen, streams

EXPECTED = {
    name: expected
    for module in (deepseek, delta, gemma, llama, others, qwen, streams)
    for name, expected in module.EXPECTED.items()
}

"""What each recipe's file must hold, worked out with numpy alone.

A function takes the recipe's config and its tensors, and returns the GGUF architecture, keys and tensors.
"""

from tests.families.expected import deepseek, llama, others, qwen

EXPECTED = {**deepseek.EXPECTED, **llama.EXPECTED, **others.EXPECTED, **qwen.EXPECTED}

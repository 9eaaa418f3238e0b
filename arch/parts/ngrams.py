"""What the hashed n-gram embeddings have in common: DeepSeek V4.1's `Engram` and Qwen4's `NgramEmbedding`.

llama.cpp counts both as per-layer embeddings (PLE); see its `LLM_KV_PLE_NGRAM_SIZE`.
"""

from functools import cache
from itertools import count, islice
from math import isqrt

TABLE = "per_layer_token_embd.weight"
# llama.cpp's limits.
LONGEST_NGRAM = 8
MOST_HEADS = 64
MOST_ROWS = 2**31 - 1


def primes_from(least: int, length: int) -> list[int]:
    return list(islice(filter(_is_prime, count(max(least, 2))), length))


@cache  # each call of a family's `parts` asks for the same primes
def _is_prime(number: int) -> bool:
    return all(number % divisor for divisor in range(2, isqrt(number) + 1))

"""What llama.cpp allocates beside a model's weights, worked out from a file's keys as its `llama_hparams` does.

The figures are for one sequence, an F16 cache, flash attention and the default batch. A family whose architecture
departs from these rules names a subclass in its `Runtime`.
"""

from collections.abc import Mapping
from typing import Any

F16, F32 = 2, 4  # bytes
BATCH = 512  # tokens; llama.cpp's `n_ubatch`
_CELL_STEP = 256
_MOST_LAYERS = 4096  # a file's keys are not to be trusted


def padded(cells: int) -> int:
    """Rounded up as llama.cpp rounds the size of a KV cache."""
    return -(-cells // _CELL_STEP) * _CELL_STEP


class Memory:
    """The sizes of the KV cache, the recurrent state and the compute buffer of one GGUF file."""

    window_period = 0  # where a file has no pattern, the last of every so many layers has full attention
    indexer_rows = 1  # how many times its key's length an indexer keeps for each token

    def __init__(self, own_keys: Mapping[str, Any]) -> None:
        """The keys lack their prefix."""
        self.keys = own_keys
        self.stored_layers = min(self.number("block_count"), _MOST_LAYERS)
        self.layers = range(self.stored_layers - self.number("nextn_predict_layers"))
        self.width = self.number("embedding_length")

    def number(self, key: str, layer: int = 0, default: int = 0) -> int:
        """A key's value for this layer, whether it holds one number for all layers or one for each."""
        value = self.keys.get(key)
        if isinstance(value, list):
            value = value[layer] if layer < len(value) else None
        return int(value) if isinstance(value, int) and value >= 0 else default

    def lists(self, key: str, layer: int) -> bool:
        """Whether a key that holds a list of layers has this one."""
        return isinstance(self.keys.get(key), list) and layer in self.keys[key]

    def cache(self, layer: int, context: int) -> int:
        """Bytes of the KV cache, with that of an indexer."""
        return F16 * (self.cached_values(layer) * self.cells(layer, context) + self.indexed(layer) * padded(context))

    def state(self, layer: int) -> int:
        """Bytes of recurrent state (`n_embd_r` and `n_embd_s`)."""
        if not self.is_recurrent(layer):
            return 0
        if length := self.number("shortconv.l_cache"):
            return F32 * self.width * (length - 1)
        history = max(0, self.number("ssm.conv_kernel") - 1)
        if head := self.number("kda.head_dim"):
            return F32 * self.heads(0) * head * (3 * history + head)
        inner, size = self.number("ssm.inner_size"), self.number("ssm.state_size")
        return F32 * (history * (inner + 2 * self.number("ssm.group_count") * size) + size * inner)

    def checkpoint(self, context: int) -> int:
        """Bytes that llama-server saves so as to go back in a text: all that later tokens would overwrite."""
        windows = (F16 * self.cached_values(each) * min(self.window(each), context) for each in self.layers)
        return sum(windows) + sum(map(self.state, self.layers))

    def compute_buffer(self, context: int, vocabulary: int) -> int:
        """An upper bound on the bytes that a batch's graph takes on the CPU."""
        activations = max(map(self.activations, self.layers), default=0)
        scores = max(map(self.scores, self.layers), default=0)
        return BATCH * (F32 * (vocabulary + activations + self.residuals()) + scores * padded(context))

    def heads(self, layer: int) -> int:
        return self.number("attention.head_count", layer)

    def kv_heads(self, layer: int) -> int:
        return self.number("attention.head_count_kv", layer, self.heads(layer))

    def head_length(self, part: str, layer: int) -> int:
        """The size of one head, where `part` is "key" or "value"."""
        usual = self.number(f"attention.{part}_length", default=self.width // (self.heads(layer) or 1))
        return self.number(f"attention.{part}_length_swa", default=usual) if self.window(layer) else usual

    def window(self, layer: int) -> int:
        """The layer's sliding window in tokens, or zero for full attention."""
        key = "attention.sliding_window_pattern"
        if isinstance(self.keys.get(key), list):
            slides = bool(self.number(key, layer))
        else:
            period = self.number(key, default=self.window_period)
            slides = bool(period and (layer + 1) % period)
        return self.number("attention.sliding_window") if slides else 0

    def cells(self, layer: int, context: int) -> int:
        """How many tokens the layer's KV cache has room for."""
        window = self.window(layer)
        return padded(min(context, window + BATCH) if window else context)

    def is_recurrent(self, layer: int) -> bool:
        if "attention.recurrent_layers" in self.keys:
            return bool(self.number("attention.recurrent_layers", layer))
        if interval := self.number("full_attention_interval"):
            return bool((layer + 1) % interval)
        return not self.kv_heads(layer)

    def cached_values(self, layer: int) -> int:
        """The values that the KV cache keeps for each token. MLA keeps only its latent, which counts as a key."""
        is_borrowed = self.number("attention.kv_source_map", layer, layer) != layer
        is_borrowed |= layer >= len(self.layers) - self.number("attention.shared_kv_layers")
        if is_borrowed or self.is_recurrent(layer):
            return 0
        values = 0 if "attention.key_length_mla" in self.keys else self.head_length("value", layer)
        return self.kv_heads(layer) * (self.head_length("key", layer) + values)

    def indexed(self, layer: int) -> int:
        """The values that the layer's own indexer keeps for each token."""
        has_own = self.number("attention.indexer.types", layer, 1) and not self.is_recurrent(layer)
        return self.indexer_rows * self.number("attention.indexer.key_length") if has_own else 0

    # The compute buffer, for each token of a batch. The factors are rounded up from what llama.cpp reserves.

    def activations(self, layer: int) -> int:
        """The values that are alive at once within a layer."""
        used, inner = self.number("expert_used_count", layer), self.number("feed_forward_length", layer)
        of_experts = used * (3 * self.number("expert_feed_forward_length", layer, inner) + 2 * self.width)
        of_heads = self.heads(layer) * (self.head_length("key", layer) + self.head_length("value", layer))
        of_indexer = self.number("attention.indexer.head_count") * self.number("attention.indexer.key_length")
        recurrent = self.number("ssm.inner_size") + self.heads(0) * self.number("kda.head_dim")
        return max(of_experts, 3 * inner, 3 * of_heads // 2, 8 * recurrent) + 3 * of_indexer

    def residuals(self) -> int:
        """The values that outlive a layer."""
        streams = self.number("hyper_connection.count", default=1) + self.number("n_deepstack_layers")
        if block := self.number("attn_res.block_size"):
            streams += len(self.layers) // block // 2
        return 6 * streams * self.width + 3 * len(self.layers) * self.number("embedding_length_per_layer_input")

    def scores(self, layer: int) -> int:
        """The bytes for each cell of the cache: masks, and an indexer's scores."""
        return F32 + F16 + (F16 if self.indexed(layer) else 0)

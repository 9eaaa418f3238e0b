"""What llama.cpp asks of a draft's GGUF file, beyond what it asks of any model's."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from gguf import Keys

from arch.repack import Shape

_NEEDS = {
    "eagle3": ("eagle3.target_layers", "eagle3.target_hidden_size", "fc.weight", "blk.0.attn_norm_2.weight"),
    "dflash": ("dflash.target_layers", "fc.weight", "enc.output_norm.weight"),
}
# A tensor, or a key that is true, and what llama.cpp then needs too.
_FOLLOWERS = {
    "eagle3.norm_before_fc": ("enc.output_norm.weight",),
    "markov_w1.weight": ("markov_w2.weight", "dflash.block_size"),
    "markov_w2.weight": ("markov_w1.weight",),
    "selector_hidden.weight": (
        *("selector_predecessor.weight", "selector_successor.weight", "dflash.block_size"),
        *("dflash.selector_rank", "dflash.selector_top_k", "dflash.conv_kernel_size", "dflash.conv_group_size"),
    ),
}


def draft_problems(keys: Mapping[str, Any], tensors: Collection[str]) -> Iterator[str]:
    architecture = keys["general.architecture"]
    present = {*tensors, *(key for key, value in keys.items() if value not in (False, []))}
    needed = list(_NEEDS[architecture])
    for name, followers in _FOLLOWERS.items():
        if name in present:
            needed += followers
    yield from (f"{name} is missing" for name in needed if name not in present)
    if architecture == "dflash" and Keys.Tokenizer.MASK_ID not in keys and "mask_embd.weight" not in tensors:
        yield f"the key {Keys.Tokenizer.MASK_ID} is missing"
    if isinstance(layers := keys.get("eagle3.target_layers"), list) and len(layers) != 3:
        yield f"eagle3.target_layers is {layers!s:.100}, but llama.cpp needs three"


def draft_shapes(architecture: str, own_keys: Mapping[str, Any], tokens: int, head_rows: int) -> dict[str, Shape]:
    """The shapes of modules that are new or differ in a draft. Zero stands for any size."""
    hidden, layers = own_keys["embedding_length"], own_keys.get("target_layers")
    width = own_keys.get("target_hidden_size", hidden)
    if not (isinstance(hidden, int) and isinstance(width, int) and isinstance(layers, list)):
        return {}
    inputs = 2 * hidden if architecture == "eagle3" else hidden
    return {
        "fc": (hidden, len(layers) * width),
        "output": (head_rows, hidden),
        "markov_w1": (tokens, 0),
        "markov_w2": (head_rows, 0),
        **dict.fromkeys(("attn_q", "attn_k", "attn_v"), (0, inputs)),
    }

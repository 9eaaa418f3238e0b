"""PLM."""

from tests.families.expected.common import decoder_keys, decoder_tensors, weights

MODULES = {
    "attn_q": "self_attn.q_proj",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    "attn_kv_b": "self_attn.kv_b_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}


def plm(config, source):
    attention = {"head_count_kv": 3, "q_lora_rank": 0, "kv_lora_rank": 128, "key_length": 80, "value_length": 96}
    keys = {f"attention.{key}": value for key, value in attention.items()} | {"rope.dimension_count": 16}
    tensors = decoder_tensors(config, source, lambda layer, _: weights(layer, MODULES))
    return "plm", decoder_keys(config, 1e-6) | keys, tensors


EXPECTED = {"plm": plm}

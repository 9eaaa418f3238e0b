"""The config and the keys with which `verify --layers` runs a model's first layers alone."""

from arch.runtimes.first_layers import cut_config, cut_keys


def test_a_null_in_the_config_stays_null():
    nulls = dict.fromkeys(("ple_layer_ids", "kda_layers", "hybrid_override_pattern", "num_kv_shared_layers"))
    assert cut_config({"num_hidden_layers": 3, **nulls}, 2) == {"num_hidden_layers": 2, **nulls}


def test_lists_are_cut_whether_or_not_they_count_the_mtp_layer():
    keys = {
        "block_count": 4,
        "nextn_predict_layers": 1,
        "attention.indexer.types": [True, False, True],
        "attention.head_count_kv": [0, 1, 0, 1],
        "rope.dimension_sections": [8, 4, 4, 0],
    }
    assert cut_keys(keys, 2) == {
        "block_count": 2,
        "nextn_predict_layers": 0,
        "attention.indexer.types": [True, False],
        "attention.head_count_kv": [0, 1],
    }

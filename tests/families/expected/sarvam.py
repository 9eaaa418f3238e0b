"""Sarvam 30B and 105B."""

from tests.families.expected.ling2 import bailing2
from tests.families.expected.mechanisms import mla_moe, mla_yarn_keys


def sarvam_mla(config, source):
    return mla_moe(config | {"q_lora_rank": None}, source, more=mla_yarn_keys(0.1))


EXPECTED = {"sarvam-moe": bailing2, "sarvam-mla": sarvam_mla}

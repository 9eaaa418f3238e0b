"""Youtu: DeepSeek V3's attention in a dense model."""

from collections.abc import Sequence

from arch.base.component import Part
from arch.base.config import Heads, Positions, VocabularySize, Width
from arch.base.output import Metadata
from arch.families.deepseek import Latent
from arch.parts.mla import LatentConfig
from arch.parts.mlp import DenseMlp


class YoutuConfig(LatentConfig):
    vocab_size: VocabularySize = 128256
    hidden_size: Width = 2048
    intermediate_size: Width = 6144
    num_attention_heads: Heads = 16
    max_position_embeddings: Positions = 131072
    tie_word_embeddings: bool = True


class Youtu(Latent[YoutuConfig]):
    architectures = ["YoutuForCausalLM"]
    model_types = ["youtu"]
    config_type = YoutuConfig

    def parts(self) -> Sequence[Part]:
        return *super().parts(), DenseMlp(self.config.hidden_size, self.config.intermediate_size)

    def metadata(self) -> Metadata:
        # The runtime reads the experts' keys even where no layer has experts.
        return {
            "leading_dense_block_count": self.config.num_hidden_layers,
            "expert_feed_forward_length": self.config.intermediate_size,
            "expert_shared_count": 0,
        }


FAMILIES = (Youtu,)

"""The plug-in of docs/adding-a-family.md as it was released. Users have copied it, so it must not be edited."""

from arch import Decoder, DecoderConfig, DenseMlp, Family, GroupedAttention, Rope, builtin_family


class SeedOssConfig(DecoderConfig):
    """Keys beyond Llama's, and defaults that differ from Llama's."""

    head_dim: int = 128
    attention_bias: bool = True


class SeedOss(Family[SeedOssConfig]):
    architectures = ["SeedOssForCausalLM"]
    gguf_architecture = "seed_oss"
    config_type = SeedOssConfig
    required_settings = {"attention_out_bias": False, "mlp_bias": False}

    def parts(self):
        config = self.config
        return [
            Decoder(config, ffn_norm="post_attention_norm"),
            Rope(config),
            GroupedAttention(config, qkv_bias=config.attention_bias),
            DenseMlp(config.hidden_size, config.intermediate_size),
        ]


class Acme(builtin_family("DeepseekV3ForCausalLM")):
    architectures = ["AcmeForCausalLM"]

"""The DSpark module inside DeepSeek V4: a few of the model's own layers, without compression, that draft a block.

It is stored under `mtp.`, and borrows the model's embedding and head. In llama.cpp, see `graph_dsv4`.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Self

from gguf import Keys
from pydantic import Field

from arch.base.component import Part
from arch.base.config import Count, DecoderConfig, Layers, Width, unsupported
from arch.base.family import Family
from arch.base.output import Metadata, Output, Remark, Role
from arch.base.scope import Inventory, Replacements, Scope, merge
from arch.drafts.dflash import ContextFusion
from arch.drafts.draft import Draft, DraftConfig, DraftDecoder
from arch.errors import ArchError
from arch.families.deepseek_v4 import SQRT_SOFTPLUS, CompressedRope, DeepseekV4, DeepseekV4Config, SharedHeadAttention
from arch.parts.hyper_connections import Mhc
from arch.parts.mlp import SharedExperts, swiglu_clamp
from arch.parts.moe import RoutedExperts, Routing
from arch.repack import Repacker, Source

# Under its own name, a tensor that does not belong in the module would pass for multi-token prediction.
_MODULE = "dspark.mtp."


class ModuleConfig(DraftConfig, DeepseekV4Config):
    dspark_block_size: Width
    dspark_noise_token_id: Annotated[int, Field(ge=0)]
    dspark_target_layer_ids: Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1)]  # by their outputs
    dspark_markov_rank: Width = 256
    n_mtp_layers: Layers | None = None
    num_nextn_predict_layers: Count = 1

    @property
    def stage_count(self) -> int:
        """The published num_nextn_predict_layers is too small, but compress_ratios has an entry for each layer."""
        listed = len(self.compress_ratios or ()) - self.num_hidden_layers
        return self.n_mtp_layers or max(listed, self.num_nextn_predict_layers, 1)


class WindowAttention(SharedHeadAttention):
    def metadata(self) -> Metadata:
        return {key: value for key, value in super().metadata().items() if ".indexer." not in key}


@dataclass(frozen=True)
class Heads(Part):
    """The Markov head and the confidence head, as in `MarkovHead`."""

    config: ModuleConfig

    def model_tensors(self, model: Scope) -> Iterator[Output]:
        config, rank = self.config, self.config.dspark_markov_rank
        yield model.copy("markov_w1.weight", Role.MLP, config.vocab_size, rank)
        yield model.copy("markov_w2.weight", Role.MLP, config.vocab_size, rank)
        yield model.copy("conf_proj.weight", Role.CONSTANT, 1, config.hidden_size + rank)


class ModuleDecoder(DraftDecoder):
    def model_tensors(self, model: Scope) -> Iterator[Output]:
        yield model.copy("output_norm.weight", Role.NORM, self.config.hidden_size)


class DeepseekV4DSpark(Draft[ModuleConfig]):
    gguf_architecture = "dflash"
    config_type = ModuleConfig
    layer_prefix = _MODULE + "{}."
    required_settings = DeepseekV4.required_settings
    unread_settings = DeepseekV4.unread_settings
    targets_with_last_output = ("deepseek4",)

    @classmethod
    def of(cls, model: Family[DecoderConfig], target: Family[DecoderConfig]) -> Self:
        """`model` holds the module."""
        if not isinstance(model, DeepseekV4):
            raise ArchError(
                f"--dspark converts only the module of DeepSeek V4, and this model is {model.gguf_architecture}. Leave "
                "it out; a DSpark draft that is a checkpoint of its own needs only --target-model-dir."
            )
        keys = {**model.config.model_dump(exclude_unset=True), "vocab_size": model.config.vocab_size}
        if not keys.get("dspark_block_size"):
            raise ArchError(
                "config.json has no dspark_block_size, so this checkpoint has no DSpark module. Give one that has, or "
                "write its multi-token prediction with --mtp."
            )
        config = ModuleConfig.parse(keys)
        ratios = (config.compress_ratios or [])[config.num_hidden_layers :]
        if any(ratios):
            raise unsupported("compress_ratios", ratios, "llama.cpp's DSpark compresses nothing")
        if config.dspark_noise_token_id >= config.vocab_size:
            raise unsupported("dspark_noise_token_id", config.dspark_noise_token_id, "it is past vocab_size")
        count = config.stage_count
        own = {"num_hidden_layers": count, "num_target_layers": config.num_hidden_layers, "layer_types": None}
        return cls(ModuleConfig.parse({**keys, **own, "compress_ratios": [0] * count}), target)

    @property
    def target_layers(self) -> Sequence[int]:
        return [layer + 1 for layer in self.config.dspark_target_layer_ids]

    def parts(self) -> Sequence[Part]:
        config = self.config
        hidden, width = config.hidden_size, config.moe_intermediate_size
        experts = RoutedExperts(hidden, width, config.n_routed_experts, config.num_experts_per_tok)
        return (
            ModuleDecoder(config),
            ContextFusion(hidden, len(self.target_layers)),
            Mhc(config, has_head=True),
            WindowAttention(config),
            experts,
            Routing(experts, SQRT_SOFTPLUS, scale=config.routed_scaling_factor),
            SharedExperts(hidden, width),
            swiglu_clamp(config.swiglu_limit),
            Heads(config),
        )

    def replacement_table(self) -> Replacements:
        first, last = map(self.layer_prefix.format, (0, self.config.num_hidden_layers - 1))
        around = {
            "fc": f"{first}main_proj",
            "enc.output_norm": f"{first}main_norm",
            "output_norm": f"{last}norm",
            "markov_w1": f"{last}markov_head.markov_w1",
            "markov_w2": f"{last}markov_head.markov_w2",
            "conf_proj": f"{last}confidence_head.proj",
            **{f"output_hc_{name}.weight": f"{last}hc_head_{name}" for name in ("fn", "base", "scale")},
        }
        return {**merge(DeepseekV4.replacements, super().replacement_table()), **around}

    def metadata(self) -> Metadata:
        config = self.config
        return {
            **CompressedRope(config).main.metadata(),
            "feed_forward_length": config.moe_intermediate_size,
            "expert_shared_count": 1,
            "target_layers": self.target_layers,
            "block_size": config.dspark_block_size,
        }

    def tokenizer_keys(self) -> Metadata:
        return {Keys.Tokenizer.MASK_ID: self.config.dspark_noise_token_id}

    def remarks(self) -> Iterator[Remark]:
        yield from super().remarks()
        window, block = self.config.sliding_window, self.config.dspark_block_size
        yield Remark(
            f"sliding_window is {window}, which the module counts back from the start of a block, and llama.cpp from "
            f"each of its tokens: once text and block exceed {window} tokens, the draft misses up to {block} of the "
            "oldest, and may propose other tokens"
        )

    def restore(self, inventory: Inventory) -> Mapping[str, Repacker]:
        names = (name for name in inventory if name.startswith("mtp."))
        return {_MODULE + name.removeprefix("mtp."): Source(name, inventory[name]) for name in names}

    def ignored(self) -> Mapping[str, str]:
        return {
            r"(?!dspark\.).*|dspark\.mtp\.\d+\.(embed|emb\.tok_emb|head)\.weight": "they are in the target's file",
            r".*\.gate\.bias_vl": "vision and other non-text parts",
        }

"""Multi-token prediction (MTP), or NextN: one more decoder layer, which llama.cpp can run as a draft model.

In llama.cpp, see `n_layer_nextn` and `graph_mtp`.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from arch.base.config import DecoderConfig
from arch.base.family import Family, MtpLayout
from arch.base.output import Output, Remark, Role
from arch.base.scope import Inventory, Scope
from arch.errors import ArchError
from arch.repack import Concat

# DeepSeek and GLM number the module as if it were the next layer.
NEXT_LAYER = MtpLayout(
    prefixes=("model.layers.{}.",),
    layer="",
    replacements={
        "eh_proj": "eh_proj",
        "enorm": "enorm",
        "hnorm": "hnorm",
        "embed_tokens": "embed_tokens",
        "shared_head_head": "shared_head.head",
        "shared_head_norm": "shared_head.norm",
    },
)
OWN_MODULE = MtpLayout(
    prefixes=("mtp.", "model.mtp."),
    layer="layers.0.",
    replacements={
        "eh_proj": "fc",
        "enorm": "pre_fc_norm_embedding",
        "hnorm": "pre_fc_norm_hidden",
        "embed_tokens": "embed_tokens",
        "shared_head_head": "lm_head",
        "shared_head_norm": "norm",
    },
)


@dataclass(frozen=True)
class Module:
    """An MTP module as a checkpoint holds it."""

    layer_prefix: str  # of its decoder layer, in the checkpoint
    tensors: list[Output]  # around that layer
    stand_ins: list[Output]  # for the model's tensors of the same names, so only a draft file can hold them


def module_remarks(family: Family[DecoderConfig], *, is_draft: bool) -> Iterator[Remark]:
    layout = family.mtp_layout()
    if layout is None or layout.around is None:
        return
    yield from layout.around.remarks()
    stand_ins = list(layout.around.model_tensors(Scope({}, layout.replacements, layout.prefixes[0])))
    if stand_ins and not is_draft:
        yield Remark(
            f"with --keep-mtp, llama.cpp runs the module with the model's {stand_ins[0].module} in place of its own "
            f"{stand_ins[0].repacker.sources()[0].name}, so fewer drafted tokens may be accepted; the draft file of "
            "--mtp is exact"
        )


def find_module(family: Family[DecoderConfig], inventory: Inventory) -> Module:
    """The first module of the checkpoint."""
    layout = family.mtp_layout()
    if layout is None:
        raise ArchError(
            f"multi-token prediction cannot be written for this {family.gguf_architecture} model. "
            "Convert without --keep-mtp or --mtp."
        )
    index = family.config.num_hidden_layers
    prefixes = [prefix.format(index) for prefix in layout.prefixes]
    for prefix in prefixes:
        if any(name.startswith(prefix) for name in inventory):
            module = Scope(inventory, layout.replacements, prefix, f"blk.{index}.nextn.")
            if layout.around is None:
                return Module(prefix + layout.layer, list(_module_tensors(family.config, module)), [])
            stand_ins = layout.around.model_tensors(replace(module, output_prefix=""))
            return Module(prefix + layout.layer, list(layout.around.layer_tensors(module, index)), list(stand_ins))
    raise ArchError(
        f"the checkpoint has no multi-token prediction weights ({prefixes[0]}*); transformers drops them when it "
        "saves a model. Convert without --keep-mtp or --mtp, or take the draft file from the publisher's checkpoint."
    )


def with_module_as_layer(family: Family[DecoderConfig], config: Mapping[str, Any]) -> dict[str, Any]:
    """The config of a model with one more layer, which can run the module's. transformers has none of its own."""
    text = dict(config.get("text_config") or config)
    count = family.config.num_hidden_layers
    for key in ("layer_types", "mlp_layer_types"):
        if kinds := text.get(key):
            text[key] = [*kinds[:count], kinds[count - 1]]
    for part in family.parts():
        text |= part.mtp_settings()
    text["num_hidden_layers"] = count + 1
    return {**config, "text_config": text} if config.get("text_config") else text


def fillers(family: Family[DecoderConfig]) -> list[Output]:
    """Constants without effect, for the tensors that a layer of the model has and the module may lack."""
    layer = Scope({}, family.replacement_table(), "", f"blk.{family.config.num_hidden_layers}.")
    return [output for part in family.parts() for output in part.mtp_fillers(layer)]


def _module_tensors(config: DecoderConfig, module: Scope) -> Iterator[Output]:
    hidden = config.hidden_size
    yield module.copy("eh_proj.weight", Role.MLP, hidden, 2 * hidden)
    yield module.copy("enorm.weight", Role.NORM, hidden)
    yield module.copy("hnorm.weight", Role.NORM, hidden)
    # Where one of these is absent, llama.cpp takes the model's own.
    optional = {
        "embed_tokens.weight": (Role.EMBEDDING, (config.vocab_size, hidden)),
        "shared_head_head.weight": (Role.OUTPUT, (config.vocab_size, hidden)),
        "shared_head_norm.weight": (Role.NORM, (hidden,)),
    }
    yield from (module.copy(name, role, *shape) for name, (role, shape) in optional.items() if module.has(name))


def summed_projections(module: Scope, hidden: int, state_norm_width: int) -> Iterator[Output]:
    """The sum of two projections is one projection of both inputs, which is what llama.cpp runs."""
    halves = tuple(module.source(f"{name}.weight", hidden, hidden) for name in ("e_proj", "h_proj"))
    yield module.output("eh_proj.weight", Role.MLP, Concat(halves, axis=1))
    yield module.copy("enorm.weight", Role.NORM, hidden)
    yield module.copy("hnorm.weight", Role.NORM, state_norm_width)

"""Multi-token prediction: one more decoder layer, which llama.cpp can run as a draft model."""

from collections.abc import Iterator

from arch.config import DecoderConfig
from arch.errors import ArchError
from arch.family import Family, MtpLayout
from arch.output import Output, Role
from arch.scope import Inventory, Scope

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


def find_module(family: Family[DecoderConfig], inventory: Inventory) -> tuple[str, list[Output]]:
    """The prefix of the first module's decoder layer, and the tensors around that layer."""
    layout, index = family.mtp_layout(), family.config.num_hidden_layers
    if layout is None:
        raise ArchError(
            f"multi-token prediction cannot be written for this {family.gguf_architecture} model. "
            "Convert without --keep-mtp or --mtp."
        )
    prefixes = [prefix.format(index) for prefix in layout.prefixes]
    for prefix in prefixes:
        if any(name.startswith(prefix) for name in inventory):
            module = Scope(inventory, layout.replacements, prefix, f"blk.{index}.nextn.")
            return prefix + layout.layer, list(_module_tensors(family.config, module))
    raise ArchError(
        f"the checkpoint has no multi-token prediction weights ({prefixes[0]}*); transformers drops them when it "
        "saves a model. Convert without --keep-mtp or --mtp, or take the draft file from the publisher's checkpoint."
    )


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

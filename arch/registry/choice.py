"""The supported families, and the choice of one for a config."""

from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from difflib import get_close_matches
from typing import Any, NoReturn

from arch.base.class_names import class_names, fits_any_model, generates_text, has_other_head, meant_names, own_class
from arch.base.config import DecoderConfig
from arch.base.family import Family, FamilyType
from arch.base.output import Remark
from arch.drafts import refuse_draft
from arch.errors import ArchError
from arch.families import BY_CLASS, BY_MODEL_TYPE, builtin_families
from arch.parts.rope_keys import misplaced_keys
from arch.registry.plugins import load_plugins, working_plugins

Config = Mapping[str, Any]
Choice = tuple[FamilyType, list[Remark]]

# This wrapper holds any text model, so its name tells nothing about the family.
_MISTRAL_WRAPPER = ("Mistral3ForConditionalGeneration", "mistral3")
# These are known to hand text to whichever model they hold, and to change nothing of what it gives.
_OPEN_WRAPPERS = (*_MISTRAL_WRAPPER, "NemotronH_Omni_Reasoning_V3", "NemotronH_Nano_Omni_Reasoning_V3")
# Unless they say otherwise, these tie the head, whatever the text model's config holds.
_TYING_WRAPPERS = (
    *_MISTRAL_WRAPPER,
    *("Gemma4ForConditionalGeneration", "gemma4", "Gemma4UnifiedForConditionalGeneration", "gemma4_unified"),
)
# The keys of mechanisms that a family without them cannot simply pass over.
_MECHANISMS = (
    {"num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"},
    {"kv_lora_rank"},
    {"index_topk"},
    {"linear_num_key_heads"},
    {"rotary_dim"},
)
# These ask for biases that llama.cpp may lack. Such a model converts if those biases are all zero.
_BIAS_SETTINGS = ("attention_bias", "mlp_bias", "use_bias", "conv_bias", "mamba_proj_bias")
_PHI_MOE = (
    "llama.cpp computes Phi-MoE with RMS norms and softmax routing, where the model has LayerNorm and sparsemixer, "
    "so no file would give its logits"
)
_AX_K1 = "A.X-K1 normalises the output of each MoE block (post_mlp_layernorm), which no llama.cpp graph with MLA does"
_AX_K2 = (
    "A.X-K2 gates its RMS norms by small MLPs, and makes its queries and attention's gate from the query LoRA both "
    "before and after its norm, which no llama.cpp graph with MLA does"
)
_KOLIBRI_1_1 = (
    "Kolibri 1.1's indexed layers round their keys and values to NVFP4, share them, and attend only to the tokens that "
    "an indexer picks; llama.cpp's kolibri1 does none of that, so no file would give its logits, even for a short text"
)
_MINICPM5_MOE = (
    "MiniCPM5-MoE has a sigmoid gate on each element of attention's output, and no norm on queries and keys; "
    "llama.cpp has no architecture that combines these with its experts, so no file would give its logits"
)
_LING_1 = "Ling 1 shares only its model_type with Ling 2. Convert it with llama.cpp's own converter"
_LING_2_5 = "Ling 2.5 and 2.6 mix MLA with lightning attention, which no llama.cpp graph does"
# Classes and model types that come near a supported family, and why they are not converted.
_REFUSED = {
    **dict.fromkeys(("PhimoeForCausalLM", "PhiMoEForCausalLM", "phimoe"), _PHI_MOE),
    **dict.fromkeys(("Kolibri1_1ForCausalLM", "kolibri1_1"), _KOLIBRI_1_1),
    **dict.fromkeys(("MiniCPM5MoeForCausalLM", "MiniCPM5MoEForCausalLM", "minicpm5_moe"), _MINICPM5_MOE),
    **dict.fromkeys(("AXK1ForCausalLM", "axk1"), _AX_K1),
    **dict.fromkeys(("AXK2ForCausalLM", "axk2"), _AX_K2),
    "BailingMoeForCausalLM": _LING_1,
    "BailingMoeV2_5ForCausalLM": _LING_2_5,
}


def supported_architectures() -> dict[str, FamilyType]:
    """The names that `architectures` in config.json may hold. A broken plug-in is logged as a warning."""
    return _by_name([*working_plugins(), *builtin_families()])


def builtin_family(architecture: str) -> FamilyType:
    """The class that converts an architecture, for a plug-in to derive from."""
    if family := _builtin_of_class(architecture):
        return family
    raise ArchError(f"{architecture} is not a built-in architecture.")


def load_family(config: Config) -> Family[DecoderConfig]:
    """The family of a config or, if that is a multimodal wrapper's, of the text model inside."""
    refuse_draft(config)
    text = _text_config(config)
    if text is config:
        family_type, remarks = _choose(config) or _refuse(config)
    else:
        family_type, remarks = _choose_for_wrapper(config, text)
        remarks += misplaced_keys(config, text)
        text = {"auto_map": config.get("auto_map"), **text}  # a wrapper's own code brings its text model's
    family = family_type(family_type.config_type.parse(text)).variant()
    family.config_remarks = (*remarks, *family.config_remarks)
    return family


def load_family_despite_biases(config: Config) -> tuple[Family[DecoderConfig], ArchError | None]:
    """If only the biases are refused: the family without them, and the refusal that holds unless all are zero."""
    try:
        family = load_family(config)
        family.parts()
    except ArchError as refusal:
        with suppress(ArchError):
            family = load_family(_without_biases(config))
            family.parts()
            return family, refusal
        raise
    return family, None


def _without_biases(config: Config) -> dict[str, Any]:
    changed = {key: False if key in _BIAS_SETTINGS else value for key, value in config.items()}
    if isinstance(text := config.get("text_config"), Mapping):
        changed["text_config"] = _without_biases(text)
    return changed


def config_by_class(config: Config) -> Config | None:
    """Where the class and model_type name different families: the config with the model_type of the class."""
    named = _family_of_class(class_names(config))
    model_type = _model_type(config)
    if not named or not named.model_types or "text_config" in config:
        return None
    if not model_type or model_type in named.model_types:
        return None
    return {**config, "model_type": named.model_types[0]}


def names_its_family(wrapper: Config) -> bool:
    """Whether a multimodal wrapper's own class or model_type tells what its text model is."""
    names = [meant for name in class_names(wrapper) for meant in (name, *meant_names(name))]
    return bool(_family_of_class(names) or _family_of_model_type(_model_type(wrapper)))


def _text_config(config: Config) -> Config:
    text = config.get("text_config")
    if not isinstance(text, Mapping):
        return config
    # The output head belongs to the wrapper.
    tied = config.get("tie_word_embeddings")
    if tied is None and _is_one_of(config, _TYING_WRAPPERS):
        tied = True
    # Some text models take inputs from within the tower.
    text = {**text, "vision_config": config.get("vision_config")}
    return text if tied is None else {**text, "tie_word_embeddings": tied}


def _choose_for_wrapper(config: Config, text: Config) -> Choice:
    name = _name(config)
    if _is_one_of(config, _MISTRAL_WRAPPER):
        if not class_names(text):
            text = {"model_type": "mistral", **text}
        family, remarks = _choose(text) or _refuse(text)
    elif choice := _choose(config):
        return choice
    elif not _name(text):
        raise ArchError(
            f"config.json: the text model in {name or 'this wrapper'} names no class or model_type, and its keys and "
            "tensors do not single out a supported family. If it is one that --print-supported-models lists, add "
            '"architectures": ["ITS_CLASS"] to its section of the config.'
        )
    else:
        family, remarks = _choose(text) or _refuse(text, within=name)
    if not name or name in _OPEN_WRAPPERS:
        return family, remarks
    is_plain = generates_text(name) or fits_any_model(name) or _MISTRAL_WRAPPER[0] in meant_names(name)
    return family, [_odd_class_remark(config, family, "text_config", is_plain or not class_names(config)), *remarks]


def _choose(config: Config) -> Choice | None:
    """Choose by the class and by model_type, either of which may be absent or odd."""
    names, model_type = class_names(config), _model_type(config)
    meant = [each for name in names for each in meant_names(name)]
    named = _family_of_class(names) or _family_of_class(meant)
    if named is None:
        return None if _REFUSED.keys() & meant else _choose_by_model_type(config)
    is_exact = not set(names).isdisjoint(named.architectures)
    # A plug-in answers for its class, whatever model_type it shares with others.
    is_plug_in = named is not _builtin_of_class(named.architectures[0])
    if model_type and model_type not in named.model_types and not is_plug_in:
        return _settle_contradiction(config, named)
    if is_exact and (is_plug_in or not _foreign_class(config, named)):
        return named, []
    return named, [_odd_class_remark(config, named, "its name", is_plain=True)]


def _choose_by_model_type(config: Config) -> Choice | None:
    """For a config whose class is absent or unknown."""
    family = _family_of_model_type(_model_type(config))
    if family is None:
        return None
    names = class_names(config)
    if not names:
        return family, []
    is_plain = fits_any_model(names[0]) or names[0].endswith(tuple(family.architectures))
    return family, [_odd_class_remark(config, family, "model_type", is_plain)]


def _settle_contradiction(config: Config, named: FamilyType) -> Choice:
    """Choose between a class and a model_type that contradict each other. transformers goes by model_type."""
    name, typed = _name(config), _family_of_model_type(_model_type(config))
    facts = f"architectures names {name}, but model_type is {_model_type(config):.100}"
    if own_class(config) and not _foreign_class(config, named):
        return named, [Remark(f"{facts}; the class is followed, as in auto_map", is_warning=False)]
    if typed is None or _lacks_mechanism(typed, named, config):
        return named, [Remark(f"{facts}; the file follows the class, where transformers would follow model_type")]
    if _foreign_class(config, typed):
        return typed, [_odd_class_remark(config, typed, "model_type", is_plain=False)]
    text = f"{facts}; as in transformers, model_type decides: converted as {typed.architectures[0]}"
    return typed, [Remark(text, is_warning=False)]


def _lacks_mechanism(typed: FamilyType, named: FamilyType, config: Config) -> bool:
    """Whether the config describes something, such as experts, that only the family of its class has."""
    given = {key for key, value in config.items() if value}
    for keys in _MECHANISMS:
        class_has_it = not keys.isdisjoint(named.config_type.model_fields)
        type_has_it = not keys.isdisjoint(typed.config_type.model_fields)
        if keys & given and class_has_it and not type_has_it:
            return True
    return False


def _odd_class_remark(config: Config, family: FamilyType, reason: str, is_plain: bool) -> Remark:
    """`is_plain` says whether the name gives no cause to think that the class computes anything else."""
    name = _name(config)
    if has_other_head(name):
        raise ArchError(
            f"config.json: the architecture {name} is not supported: its head does not predict tokens. "
            "Convert the language model that it was made from."
        )
    outcome = f"converted as {family.architectures[0]}, going by {reason}"
    if foreign := _foreign_class(config, family):
        return Remark(f"{name} is {outcome}, but auto_map names {foreign:.100}, whose code may compute something else")
    if not is_plain:
        return Remark(f"the unknown class {name} is {outcome}; it may compute something else")
    return Remark(f"the class {name} is {outcome}", is_warning=False)


def _foreign_class(config: Config, family: FamilyType) -> str | None:
    """The class of the checkpoint's own code, unless that is its publisher's code for this family."""
    own = own_class(config)
    return own if own and {own, *meant_names(own)}.isdisjoint(family.architectures) else None


def _model_type(config: Config) -> str:
    return str(config.get("model_type") or "")


def _name(config: Config) -> str:
    return next(iter(class_names(config)), _model_type(config))[:100]


def _is_one_of(config: Config, names: Collection[str]) -> bool:
    return _name(config) in names or _model_type(config) in names


def _by_name(families: Iterable[FamilyType]) -> dict[str, FamilyType]:
    return {name: family for family in families for name in family.architectures}


def _builtin_of_class(name: str) -> FamilyType | None:
    return BY_CLASS[name].load() if name in BY_CLASS else None


def _family_of_class(names: list[str]) -> FamilyType | None:
    """Plug-ins are imported only if none of the names is built in."""
    for name in names:
        if family := _builtin_of_class(name):
            return family
    plugins = load_plugins().families if names else ()
    return next((family for family in plugins if not set(names).isdisjoint(family.architectures)), None)


def _family_of_model_type(model_type: str) -> FamilyType | None:
    if model_type in BY_MODEL_TYPE:
        return BY_MODEL_TYPE[model_type].load()
    return next((family for family in load_plugins().families if model_type in family.model_types), None)


def _refuse(config: Config, within: str = "") -> NoReturn:
    """`within` is the wrapper around this text model."""
    name = _name(config)
    if not name:
        raise ArchError("config.json has neither `architectures` nor `model_type`. Add the model's class name.")
    for known in (name, *meant_names(name), _model_type(config)):
        if known in _REFUSED:
            raise ArchError(f"config.json: the architecture {name} is not supported: {_REFUSED[known]}.")
    plugins = load_plugins()
    nearest = ", ".join(get_close_matches(name, {*BY_CLASS, *_by_name(plugins.families)}, cutoff=0))
    of_wrapper = f", nor is its wrapper {within}" if within else ""
    refusal = (
        f"config.json: the architecture {name} is not supported{of_wrapper}. "
        f"The nearest supported ones are {nearest}; --print-supported-models lists them all."
    )
    raise ArchError(" ".join([refusal, *plugins.failures]))

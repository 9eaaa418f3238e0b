"""Adapters merged by PEFT, as a reference that shares no arithmetic with our merge."""

import json
import re
import tempfile
import warnings
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

from convert.errors import InputError
from convert.lora.adapter import KEY_PREFIX, Adapter
from convert.lora.names import split_prefix


def merged_by_peft(model: Any, adapters: Sequence[tuple[Adapter, float]], vocabulary_size: int) -> Any:
    if model.get_input_embeddings().num_embeddings != vocabulary_size:
        model.resize_token_embeddings(vocabulary_size, mean_resizing=False)
    for number, (adapter, scale) in enumerate(adapters):
        with tempfile.TemporaryDirectory(prefix="moe2gguf-") as folder, warnings.catch_warnings(action="ignore"):
            try:
                _save_renamed(adapter, _decoder_name(model), Path(folder), is_first=not number)
                model = _merge(model, folder, scale)
            except Exception as error:  # PEFT has no error type of its own
                reason = str(error).strip().partition("\n")[0]
                raise InputError(f"PEFT cannot merge {adapter.folder} ({reason:.300}). Leave out --logits.") from None
    return model


def _decoder_name(model: Any) -> str:
    embedding = model.get_input_embeddings()
    return next(str(name) for name, module in model.named_modules() if module is embedding).rpartition(".")[0]


def _save_renamed(adapter: Adapter, decoder: str, folder: Path, *, is_first: bool) -> None:
    """PEFT passes over keys whose prefix is not the model's, so it gets a copy under the model's own names."""
    import peft
    from safetensors.torch import save_file

    def renamed(name: str) -> str:
        inner = split_prefix(name)[1]
        return inner if inner.startswith("lm_head") else f"{decoder}.{inner}"

    # A later adapter's copy of an embedding would undo the factors that earlier ones have put on it.
    keys = [key for key in adapter.weights if is_first or not key.endswith(".base_layer.weight")]
    tensors = peft.load_peft_weights(str(adapter.folder), device="cpu")
    save_file(
        {KEY_PREFIX + renamed(key): tensors[key].float().contiguous().clone() for key in keys},
        folder / "adapter_model.safetensors",
    )
    # Modules that are targeted and have no factors then stay as they are.
    config = {"peft_type": "LORA", **adapter.document, "init_lora_weights": True, "task_type": None}
    if not isinstance(config.get("target_modules"), str):
        config["target_modules"] = [split_prefix(name)[1] for name in config.get("target_modules") or ()]
    else:
        modules = (target.module for target in adapter.targets if not target.is_parameter)
        config["target_modules"] = sorted({renamed(module) for module in modules})
    config["target_parameters"] = [split_prefix(name)[1] for name in adapter.config.target_parameters] or None
    # A tower may have modules of the same names, and the copy has no tensors for those.
    beside_text = rf"(?!{re.escape(decoder)}\.|lm_head).*"
    endings = tuple(split_prefix(module)[1] for module in adapter.config.modules_to_save)
    holders = {module for name in adapter.saved for module in accumulate(renamed(name).split("."), "{}.{}".format)}
    saved = {module for module in holders if module.endswith(endings)}
    config |= {"exclude_modules": beside_text, "modules_to_save": sorted(saved) or None}
    for setting in ("rank_pattern", "alpha_pattern"):
        config[setting] = _with_prefix(config.get(setting) or {}, adapter, decoder)
    (folder / "adapter_config.json").write_text(json.dumps(config))


def _with_prefix(patterns: dict[str, Any], adapter: Adapter, decoder: str) -> dict[str, Any]:
    """Patterns that begin with the prefix of the adapter's layers get the model's in its place."""
    prefixes = (split_prefix(target.module)[0] for target in adapter.targets if ".layers." in target.module)
    old = re.escape(next(prefixes, f"{decoder}.")).replace(r"\.", r"\\?\.")
    renamed: dict[str, Any] = {}
    for pattern, value in patterns.items():
        renamed.setdefault(re.sub(rf"^(\^?){old}(?=layers|embed)", rf"\1{decoder}.", pattern), value)
    return renamed


def _merge(model: Any, folder: str, scale: float) -> Any:
    import peft

    tuned: Any = peft.PeftModel.from_pretrained(model, folder)
    before_dora: list[tuple[Any, Any]] = []
    for layer in tuned.modules() if scale != 1 else ():
        if not hasattr(layer, "use_dora"):  # no LoRA layer
            continue
        if any(layer.use_dora.values()):  # which is not linear in its factors
            before_dora.append((layer.get_base_layer(), layer.get_base_layer().weight.clone()))
        else:
            layer.scaling = {name: scale * own for name, own in layer.scaling.items()}
    merged = tuned.merge_and_unload()
    for module, weight in before_dora:
        module.weight.copy_(weight.lerp(module.weight, scale))
    return merged

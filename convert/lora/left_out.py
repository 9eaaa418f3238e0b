"""An adapter's tensors on modules of the text model that the GGUF file leaves out."""

import re
from collections.abc import Collection
from dataclasses import replace

from arch.binding import Mtp
from arch.config import DecoderConfig
from arch.family import Family
from convert.lora.adapter import Adapter, report_left_out
from convert.lora.names import plain_name
from convert.remarks import Remarks

_MTP = "multi-token prediction"
_MTP_MODULE = re.compile(r"model\.mtp[._]|model\.layers\.(\d{1,9})\.")
_MTP_MARKER = re.compile(r"model\.layers\.(\d{1,9})\.(eh_proj|enorm|hnorm|shared_head)\.")
_MTP_COUNTS = ("num_nextn_predict_layers", "num_mtp_modules", "mtp_num_hidden_layers")


def without_left_out_modules(
    adapter: Adapter, family: Family[DecoderConfig], stored: Collection[str], mtp: Mtp, remarks: Remarks
) -> Adapter:
    """`stored` are the names of the base's tensors, as far as they are known."""
    keys = {name: [key] for name, key in adapter.saved.items()}
    for target in adapter.targets:
        keys.setdefault(target.name, []).extend(each.name for each in (target.a, target.b, target.magnitude) if each)
    unwritten = _mtp_modules(family.config, [*keys, *stored])
    if mtp is not Mtp.OMIT:
        unwritten -= set(map(_module, stored))
    rules = [(re.compile(pattern), reason) for pattern, reason in family.ignored().items()]
    left_out: dict[str, list[str]] = {}
    kept = set()
    for name, own_keys in keys.items():
        reason = next((reason for pattern, reason in rules if pattern.fullmatch(plain_name(name))), None)
        if _module(name) in unwritten:
            reason = _MTP
        if reason:
            left_out.setdefault(reason, []).extend(own_keys)
        else:
            kept.add(name)
    report_left_out(adapter.file.name, left_out, remarks, is_futile=not kept and not adapter.is_own)
    return replace(
        adapter,
        targets=tuple(target for target in adapter.targets if target.name in kept),
        saved={name: key for name, key in adapter.saved.items() if name in kept},
    )


def _module(name: str) -> str | None:
    """The number of the layer that a tensor lies in, or "mtp"."""
    match = _MTP_MODULE.match(plain_name(name))
    return (match[1] or "mtp") if match else None


def _mtp_modules(config: DecoderConfig, names: Collection[str]) -> set[str | None]:
    """A layer past the last predicts tokens if its tensors or the config say so. Any other is a mismatch."""
    counts = [getattr(config, key, 0) for key in _MTP_COUNTS]
    layers = config.num_hidden_layers
    counted = range(layers, layers + max((count for count in counts if isinstance(count, int)), default=0))
    marked = {int(match[1]) for name in names if (match := _MTP_MARKER.match(plain_name(name)))}
    numbers = {int(module) for module in map(_module, names) if module and module != "mtp"}
    return {"mtp", *(str(each) for each in numbers if each in counted or (each >= layers and each in marked))}

"""The family of a draft."""

from collections.abc import Mapping
from typing import Any

from arch.base.config import DecoderConfig
from arch.base.family import Family
from arch.drafts import EAGLE3
from arch.drafts.deepseek_v4 import DeepseekV4DSpark
from arch.drafts.dflash import DFlash
from arch.drafts.draft import Draft, DraftConfig
from arch.drafts.eagle3 import Eagle3


def standalone_draft(config: Mapping[str, Any], method: str, target: Family[DecoderConfig]) -> Draft[DraftConfig]:
    return Eagle3.of(config, target) if method == EAGLE3 else DFlash.of(config, target, method)


def module_draft(model: Family[DecoderConfig], target: Family[DecoderConfig]) -> Draft[DraftConfig]:
    """The DSpark module that a model holds beside its own layers."""
    return DeepseekV4DSpark.of(model, target)

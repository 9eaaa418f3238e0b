"""One module per group of related families."""

from arch.config import DecoderConfig
from arch.families.deepseek import DeepseekV2, DeepseekV3
from arch.families.glm import Glm4MoeLite
from arch.families.granite import GraniteMoe
from arch.families.llama import Llama
from arch.family import Family

FAMILIES: tuple[type[Family[DecoderConfig]], ...] = (
    DeepseekV2,
    DeepseekV3,
    Glm4MoeLite,
    GraniteMoe,
    Llama,
)

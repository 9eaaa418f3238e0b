"""Convert Hugging Face checkpoints to GGUF. The names in `__all__` are the whole public API."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from convert.checks.contents import Check
    from convert.checks.imatrix import RareExpert
    from convert.errors import ConvertError, InputError, StorageError, UsageError
    from convert.jobs.calibrate import Calibration, calibrate
    from convert.jobs.converting import gguf2gguf, hf2gguf
    from convert.jobs.edit import Edit, KeyChange, edit
    from convert.jobs.evaluate import Evaluation, evaluate
    from convert.jobs.experts import rewrite_experts
    from convert.jobs.info import ModelInfo, model_info
    from convert.jobs.lora import lora2gguf, merge_loras
    from convert.jobs.npz import hf2npz
    from convert.jobs.release import Release, ReleaseType, release
    from convert.jobs.verify import Verification, verify
    from convert.pipeline.evaluator import Quality
    from convert.plan.placement import MemoryUse, Placement
    from convert.plan.rounding import LayerError
    from convert.result import Result, TensorInfo, Written
    from convert.version import __version__

__all__ = [
    "Calibration",
    "Check",
    "ConvertError",
    "Edit",
    "Evaluation",
    "InputError",
    "KeyChange",
    "LayerError",
    "MemoryUse",
    "ModelInfo",
    "Placement",
    "Quality",
    "RareExpert",
    "Release",
    "ReleaseType",
    "Result",
    "StorageError",
    "TensorInfo",
    "UsageError",
    "Verification",
    "Written",
    "__version__",
    "calibrate",
    "edit",
    "evaluate",
    "gguf2gguf",
    "hf2gguf",
    "hf2npz",
    "lora2gguf",
    "merge_loras",
    "model_info",
    "release",
    "rewrite_experts",
    "verify",
]
# Each name is imported when it is first used, so that a command loads only its own job.
_HOMES = {
    "checks.contents": ["Check"],
    "checks.imatrix": ["RareExpert"],
    "errors": ["ConvertError", "InputError", "StorageError", "UsageError"],
    "jobs.calibrate": ["Calibration", "calibrate"],
    "jobs.edit": ["Edit", "KeyChange", "edit"],
    "jobs.evaluate": ["Evaluation", "evaluate"],
    "jobs.experts": ["rewrite_experts"],
    "jobs.converting": ["gguf2gguf", "hf2gguf"],
    "jobs.info": ["ModelInfo", "model_info"],
    "jobs.lora": ["lora2gguf", "merge_loras"],
    "jobs.npz": ["hf2npz"],
    "jobs.release": ["Release", "ReleaseType", "release"],
    "jobs.verify": ["Verification", "verify"],
    "pipeline.evaluator": ["Quality"],
    "plan.placement": ["MemoryUse", "Placement"],
    "plan.rounding": ["LayerError"],
    "result": ["Result", "TensorInfo", "Written"],
    "version": ["__version__"],
}

if not TYPE_CHECKING:  # or a misspelt name would pass

    def __getattr__(name: str) -> object:
        for module, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"convert.{module}"), name)
        raise AttributeError(f"module 'convert' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__

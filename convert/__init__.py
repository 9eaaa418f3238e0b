"""Convert Hugging Face checkpoints to GGUF. The names in `__all__` are the whole public API."""

from convert.collector import collector_paused

with collector_paused():
    from convert.checks.contents import Check
    from convert.checks.imatrix import RareExpert
    from convert.errors import ConvertError, InputError, StorageError, UsageError
    from convert.jobs.calibrate import Calibration, calibrate
    from convert.jobs.edit import Edit, KeyChange, edit
    from convert.jobs.evaluate import Evaluation, evaluate
    from convert.jobs.experts import rewrite_experts
    from convert.jobs.gguf2gguf import gguf2gguf
    from convert.jobs.hf2gguf import hf2gguf
    from convert.jobs.info import ModelInfo, model_info
    from convert.jobs.lora2gguf import lora2gguf
    from convert.jobs.lora_merge import merge_loras
    from convert.jobs.npz import hf2npz
    from convert.jobs.release import Release, ReleaseType, release
    from convert.jobs.verify import Verification, verify
    from convert.pipeline.evaluator import Quality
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
    "ModelInfo",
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

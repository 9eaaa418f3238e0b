"""A GPU rounds as well as the CPU, and the same each time. These run only where there is one."""

import pytest
import torch

from convert import hf2gguf, verify
from fixtures.families import RECIPES
from tests.calibration.texts import CONTEXT, write_letters

if not torch.cuda.is_available():
    pytest.skip("there is no CUDA device", allow_module_level=True)


@pytest.mark.parametrize("name", ["deepseek-v3", "qwen3.5-moe", "gpt-oss", "llama-4", "deepseek-v4", "granite-moe"])
@pytest.mark.parametrize("wanted", [{"outtype": "q4_0"}, {"target_size": "7bpw"}], ids=["preset", "size"])
def test_it_gains_what_the_cpu_does(name, wanted, tmp_path):
    folder = RECIPES[name].publish(tmp_path / "model", torch.bfloat16)
    options = {"calibrate": write_letters(tmp_path / "text.txt", 40 * CONTEXT), "context": CONTEXT, **wanted}

    cpu, cuda, again = (
        hf2gguf(folder, tmp_path / str(number) / "m.gguf", device=device, **options)
        for number, device in enumerate(("cpu", "cuda", "cuda"))
    )

    ours, expected = (sum(each.feedback / each.nearest for each in result.layer_errors) for result in (cuda, cpu))
    assert ours == pytest.approx(expected, rel=0.08)
    assert cuda.paths[0].read_bytes() == again.paths[0].read_bytes()
    assert verify(*cuda.paths, folder).ok

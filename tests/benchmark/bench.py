"""What the cases of one run share: their options, and the folder of their inputs."""

import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path


@dataclass
class Bench:
    data: Path
    outfile: Path
    peer: str | None  # another converter's command
    native: str | None  # the folder of llama.cpp's programs, built for this machine
    every_baseline: bool
    device: str | None  # an accelerator

    def checkpoint(self, kind, builder="fixtures.large"):
        folder = self.data / kind
        if not (folder / "config.json").exists():
            subprocess.run([sys.executable, "-m", builder, kind, folder], check=True)
            size = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
            print(f"{kind}: {size / 1e9:.2f} GB", file=sys.stderr)
        return folder

    def free_disk(self):
        """Only the BF16 checkpoint stays, since most groups use it."""
        for path in self.data.iterdir():
            if path.is_file():
                path.unlink()
            elif path.name != "bf16":
                shutil.rmtree(path)

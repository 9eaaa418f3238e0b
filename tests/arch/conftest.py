import sys

import pytest


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Lay out a package as pip does."""

    def install(module, source, entries):
        site = tmp_path / f"site-{module}"
        info = site / f"{module}-1.0.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 1.0\n")
        lines = [f"{name} = {target}" for name, target in entries.items()]
        (info / "entry_points.txt").write_text("\n".join(["[moe2gguf.families]", *lines]))
        (site / f"{module}.py").write_text(source)
        monkeypatch.syspath_prepend(site)
        installed.append(module)

    installed = []
    yield install
    for module in installed:
        sys.modules.pop(module, None)

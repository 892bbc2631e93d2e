import json
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.helpers.stock_readers import read_as_stock_transformers

pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")
SAMPLES = Path(__file__).parent / "samples"


@contextmanager
def edited_tensors(folder):
    content = safetensors.load((folder / "model.safetensors").read_bytes())
    yield content
    safetensors.save_file(content, folder / "model.safetensors", {"format": "pt"})


class Sample:
    """A copy of a sample checkpoint, to be changed."""

    def __init__(self, name, parent):
        self.path = shutil.copytree(SAMPLES / name, parent / name)
        self.expected = safetensors.load_file(SAMPLES / name / "expected.safetensors")
        self.file = self.path / "model.safetensors"

    @contextmanager
    def config(self):
        content = json.loads((self.path / "config.json").read_text())
        yield content
        (self.path / "config.json").write_text(json.dumps(content))

    def tensors(self):
        return edited_tensors(self.path)

    def split(self):
        """Into two shards, with each layer's tensors in both. Returns the index's map."""
        content = sorted(safetensors.load(self.file.read_bytes()).items())
        self.file.unlink()
        for shard in range(2):
            safetensors.save_file(dict(content[shard::2]), self.path / f"model-{shard}.safetensors")
        return self.index({name: f"model-{at % 2}.safetensors" for at, (name, _) in enumerate(content)})

    def index(self, places):
        (self.path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
        return places


@pytest.fixture(autouse=True)
def _stock_transformers(monkeypatch):
    """Another test may have imported the integration, and here transformers stands for another reader."""
    read_as_stock_transformers(monkeypatch)


@pytest.fixture
def sample(tmp_path):
    return lambda name: Sample(name, tmp_path)

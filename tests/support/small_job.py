"""The toy job with an export and a config section of its own. A launch takes a fraction of a second."""

import hashlib
import json
from dataclasses import dataclass, field

from safetensors.torch import load_file, save_file

from models import EDITABLE
from training import RunConfig

from . import jobs, toy


@dataclass
class Penalty:
    weight: float = field(default=1.0, metadata=EDITABLE)
    applies: bool = True
    export_note: str = field(default="", metadata=EDITABLE)


@dataclass
class Config(toy.Config):
    penalty: Penalty = field(default_factory=Penalty)

    def unused_keys(self):
        return {} if self.penalty.applies else {"penalty.weight": "penalty.applies is off"}


class Small(toy.Toy):
    def __init__(self, config: RunConfig, recipe):
        super().__init__()
        self.penalty = config.penalty

    def forward(self, batch):
        return {"error": super().forward(batch)["error"]._replace(weight=self.penalty.weight)}

    def export(self, folder):
        (folder / "note.txt").write_text(self.penalty.export_note)
        weights = {name: weight for name, weight in self.state_dict().items() if not name.startswith("teacher.")}
        save_file(weights, folder / "model.safetensors")

    def load_export(self, path):
        self.load_state_dict(load_file(f"{path}/model.safetensors"), strict=False)


JOB = toy.JOB.fork("small", config_class=Config, build_model=Small)
main = JOB.train


def arguments(folder, corpus, *overrides):
    return [__name__, *toy.arguments(folder, corpus / "table.arrow", "train.steps=4", *overrides)[1:]]


def train(folder, corpus, *overrides):
    jobs.run(*arguments(folder, corpus, *overrides))
    return jobs.metrics(folder)


def launches(folder):
    path = folder / "launches.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def digest(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def contents(folder):
    """What a launch that changes nothing must leave as it is."""
    return {path: digest(path) for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}

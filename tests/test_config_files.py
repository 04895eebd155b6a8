"""Reading a config: files, overrides, types, and what is stored of it."""

import enum
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

import pytest

import train_vlm
from training import RunConfig, RunError, load_config
from training.config import build_config, config_values, redact
from training.run.edits import find_edits

DEMO = "configs/vlm/demo.yaml"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.stepz=3", "unknown key train.stepz; did you mean train.steps?"),
        ("train.lr=3", "did you mean optimizer.lr?"),
        ("data.train.0.wieght=2", "did you mean data.train.0.weight?"),
        ("train.steps=many", "train.steps must be a whole number, not 'many'"),
        ("train.parallel=zero", "train.parallel must be one of ddp, fsdp"),
        ("log.every=0", "log.every must be at least 1"),
        ("data.train=x.tar", "data.train must be a list"),
        ("data.train.5.weight=1", "a list index from 0 to 1"),
        ("optimizer.part_lr.visual=0", "the parts are vision, connector"),
        ("train.micro_batch_size=5", "must be a multiple"),
        ("--steps", "overrides look like key=value"),
    ],
)
def test_a_wrong_key_or_value_fails_at_once_and_helps(override, message):
    with pytest.raises(RunError, match=re.escape(message)):
        load_config(train_vlm.Config, [DEMO, override])


def test_inheritance_overrides_and_the_default_folder(tmp_path):
    text = f"base: {DEMO}\r\noptimizer: {{lr: 3e-5}}\r\ndata:\r\n  train: [a.tar, b.tar]\r\nseed: ${{train.steps}}\r\n"
    (tmp_path / "mine.yaml").write_text(text, encoding="utf-8-sig")
    config = load_config(
        train_vlm.Config,
        [
            str(tmp_path / "mine.yaml"),
            "data.train.0.weight=2",
            "data.train.1.weight=1",
            "data.val=[]",
            "train.steps=7",
            "data.system=Say: hi",
        ],
    )
    assert [(source.path, source.weight) for source in config.data.train] == [
        ("a.tar", 2),
        ("b.tar", 1),
    ] and not config.data.val
    assert (config.optimizer.lr, config.optimizer.warmup_steps, config.seed, config.output_dir, config.data.system) == (
        3e-5,
        30,
        7,
        "runs/mine",
        "Say: hi",
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: [", "not valid"),
        ("- 1", "not a list"),
        ("base: mine.yaml", "its own base"),
        ("task: mlm", "train_mlm.py"),
        ("task: VLM", "needs .vlm.$"),
    ],
)
def test_a_broken_config_file_is_named(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(RunError, match=f"mine.yaml.*{message}"):
        load_config(train_vlm.Config, [str(tmp_path / "mine.yaml")])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_is_read_in_the_encoding_that_its_editor_marked(tmp_path, encoding):
    (tmp_path / "mine.yaml").write_text(f"base: {DEMO}\ndata: {{system: Décris 图}}", encoding=encoding)
    assert load_config(train_vlm.Config, [str(tmp_path / "mine.yaml")]).data.system == "Décris 图"


class Colour(enum.Enum):
    RED = "red"


@dataclass
class Crop:
    side: int


@dataclass
class Pad:
    margin: Annotated[float, (0, 1)]


@dataclass
class Forked(RunConfig):
    size: tuple[int, int] = (1, 2)
    scales: tuple[float, ...] = ()
    layers: Literal["all"] | int | list[int] = "all"
    name: str | int | None = None
    steps: list[Crop | Pad] = field(default_factory=list)
    weights: dict[int, float] = field(default_factory=dict)
    file: Path | None = None
    colour: Colour = Colour.RED


@pytest.mark.parametrize(
    ("override", "value"),
    [
        ("size=[3, 4]", (3, 4)),
        ("scales=[1, 0.5]", (1.0, 0.5)),
        ("layers=3", 3),
        ("layers=[1, 2]", [1, 2]),
        ("name=7", 7),
        ("name=seven", "seven"),
        ("steps=[{margin: 0.5}, {side: 2}]", [Pad(0.5), Crop(2)]),
        ("weights={3: 1}", {3: 1.0}),
        ("file=a/b", Path("a/b")),
        ("colour=red", Colour.RED),
        ("output_dir=2024", "2024"),
    ],
)
def test_a_fork_s_field_types_are_read_and_stored(override, value):
    config = build_config(Forked, {}, [override])
    assert repr(getattr(config, override.partition("=")[0])) == repr(value)
    stored = json.loads(json.dumps(config_values(config)))
    assert build_config(Forked, stored) == config and find_edits(stored, config) == []


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("size=[1, 2, 3]", "size cannot be [1, 2, 3]"),
        ("size=[1, x]", "size.1 must be a whole number, not 'x'"),
        ("layers=some", "layers must be one of all or a whole number or a list such as [a, b], not 'some'"),
        ("layers=[1, x]", "layers.1 must be a whole number"),
        ("steps=[{margin: 2}]", "steps.0.margin must be from 0 to 1, not 2"),
        ("steps=[{sied: 2}]", "did you mean steps.0.side?"),
        ("steps=[{}]", "steps.0.side is required"),
        ("seed=true", "seed must be a whole number, not True"),
        ("resume=1", "resume must be true or false"),
        ("output_dir=1.10", "output_dir must be text"),
        ("optimizer.lr=.nan", "optimizer.lr must be at least 0"),
        ("train=3", "train must be a section"),
    ],
)
def test_a_wrong_value_of_a_fork_s_field_is_named(override, message):
    with pytest.raises(RunError, match=re.escape(message)):
        build_config(Forked, {}, [override])


def test_addresses_lose_their_secrets_and_prompts_stay_as_they_are():
    prompts = ["See https://a.org/find?q=cats first.", "https://a.org/?q=1", "请看https://a.org/?q=1"]
    data = {"train": ["https://me:secret@a.org/x.tar?token=secret"], "system": prompts[0], "prompts": prompts}
    config = build_config(train_vlm.Config, {"data": data, "model": {"name": "https://a.org/m?sig=secret"}})
    stored = config_values(config)
    assert "secret" not in json.dumps(stored)
    assert (stored["data"]["system"], stored["data"]["prompts"]) == (prompts[0], prompts)
    stored["data"]["system"] = redact(prompts[0])  # as the first release stored it
    assert find_edits(stored, config) == []

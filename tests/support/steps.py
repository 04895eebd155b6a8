"""A step of each script and objective, for the tests on fake and on real CUDA tensors."""

from contextlib import closing

from tests.support import files, jobs
from tools.jobs import open_config

GAN = "loss.gan={weight: 0.5, width: 8, layers: 2, adaptive: true}"
GRPO = "loss={objective: grpo, rewards: {rouge_l: 1}, kl_weight: 0.1, group_size: 2, max_new_tokens: 4}"
ONE_LAYER = ("model.tiny.text={num_hidden_layers: 1}", "model.tiny.vision={depth: 1}")
# name: (the task, a file of `write_sources`, overrides)
CASES = {
    "sft": ("vlm", "mixed", "train.ema=0.9"),
    "shared_prompts": ("vlm", "captions", "data.captions=all", "model.activation_checkpointing=true"),
    "qwen2_5_vl": ("vlm", "mixed", "model.name=tiny://qwen2_5_vl", "train.precision=fp16", "loss.chunk_tokens=4"),
    "dpo": ("vlm", "pairs", "loss={objective: dpo, sft_weight: 0.5}"),
    "simpo": ("vlm", "pairs", "loss.objective=simpo", "model.lora={rank: 2}"),
    "grpo": ("vlm", "mixed", GRPO),
    "tokenizer": ("tokenizer", "captions", GAN, "loss.entropy_weight=0.1", "model.attention=true"),
    "dar": ("tokenizer", "captions", "optimizer.kind=adamw", "model.dar.denoiser_layers=1"),
    "mlm": ("mlm", "captions", "loss.contrastive_weight=0.5"),
}


def write_sources(folder):
    folder.mkdir(exist_ok=True)
    files.write_video(folder / "clip.mp4")
    pictures = [{"image": f"{number}.jpg"} for number in range(8)]
    for number, picture in enumerate(pictures):
        (folder / picture["image"]).write_bytes(files.jpeg(number))
    question = {"QA": [{"q": "What is it?", "a": "a red circle"}]}
    media = [pictures[0] | {"video": "clip.mp4"}, pictures[1], {"video": "clip.mp4"}, {}]
    rows = {
        "mixed": [each | question for each in media * 2],
        "captions": [each | {"captions": ["a red circle", "the blue square at the top"]} for each in pictures],
        "pairs": [each | {"question": "What is it?", "chosen": "red", "rejected": "a blue one"} for each in pictures],
    }
    for name, own in rows.items():
        files.write_jsonl(folder / f"{name}.jsonl", own)


def arguments(name, sources, output, *overrides):
    """For jobs.run and jobs.Job."""
    task, source, *own = CASES[name]
    own += ONE_LAYER if task == "vlm" else ()
    words = jobs.arguments(task, output, sources / f"{source}.jsonl", "train.precision=bf16", *own, *overrides)
    if name == "dar":  # the other demo's sizes are those of a convolutional network
        words = [word for word in words if word not in jobs.SMALLER[task]]
        words[1] = str(jobs.ROOT / "configs/tokenizer/dar_demo.yaml")
    return words


def build(name, sources, *overrides):
    """The config, the model, and a micro-batch of all eight rows."""
    _, path, *words = arguments(name, sources, sources / "unused", "train.micro_batch_size=8", *overrides)
    job, config = open_config(path, words)
    _, recipe, model = job.build(config)
    with closing(job.build_stream(config, recipe, seed=0, batch_size=8).batches()) as batches:
        return config, model, next(batches)

"""Runs each comparison interleaved, on the same samples and threads, after checking that both sides agree."""

import argparse
import json
import os
import platform
import tempfile
from pathlib import Path

import torch

from . import footprint, launch, loaders, mlm_step, ranks, scale, storage, video, vlm_step
from .inputs import SHAPES, Inputs

BENCHMARKS = {
    "vlm_captions": vlm_step.captions,
    "vlm_mixed": vlm_step.mixed,
    "vlm_five_captions": vlm_step.five_captions,
    "vlm_dpo": vlm_step.dpo,
    "vlm_grpo": vlm_step.grpo,
    "caption_loader": loaders.caption_shards,
    "photo_loader": loaders.photographs,
    "collation": loaders.collation,
    "mlm_loader": loaders.mlm,
    "video": video.clips,
    "long_video": video.long_video,
    "mlm_step": mlm_step.bert_base,
    "launch": launch.first_step,
    "scaling": launch.scaling,
    "resume": scale.resume,
    "memory": scale.memory,
    "large_arrow": scale.large_arrow,
    "workers": ranks.workers,
    "epochs": ranks.epochs,
    "balance": ranks.balance,
    "remote_shards": storage.remote_shards,
    "many_files": storage.many_files,
    "validation": storage.validation,
    "parquet_memory": footprint.parquet_memory,
    "open_files": footprint.open_files,
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: all of {', '.join(BENCHMARKS)}")
    parser.add_argument("--captions", type=Path, help="real captioned pictures: anything that tools.prepare reads")
    parser.add_argument("--photos", type=Path, help="a folder of real photographs of about 500 px")
    parser.add_argument("--answers", type=Path, help="real long answers, as VideoChat rows")
    parser.add_argument("--videos", type=Path, help="a folder of real clips")
    parser.add_argument("--five-captions", type=Path, help="real pictures with five captions each, as COCO has them")
    parser.add_argument("--pairs", type=Path, help="real JSON lines of image, question, chosen and rejected")
    parser.add_argument("--shape", choices=SHAPES, default="8b", help="of the VLM; 8b has that model's proportions")
    parser.add_argument("--batch-size", type=int, help="pictures a VLM step (default: 8, and 32 with --shape 2b)")
    parser.add_argument("--no-trl", action="store_true", help="leave TRL out of the VLM steps")
    parser.add_argument("--cpu-time", action="store_true", help="time VLM steps in CPU seconds, for a busy machine")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the VLM steps' figures there")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--precision", choices=("fp32", "bf16"), default="fp32", help="of the model steps")
    parser.add_argument(
        "--peak-tflops", type=float, help="the data sheet's figure for MFU (default: a measured matrix product)"
    )
    parser.add_argument("--small", action="store_true", help="tiny sizes, only to see that everything runs")
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="an override for our VLM step, such as model.compile=true",
    )
    options = parser.parse_args()
    if unknown := set(options.names) - set(BENCHMARKS):
        parser.error(f"no benchmark named {', '.join(sorted(unknown))}")
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else f"{platform.machine()} CPU"
    print(f"{device}, {torch.get_num_threads()} threads, torch {torch.__version__}, medians of {options.rounds} rounds")
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(XDG_CACHE_HOME=folder, HF_HUB_DISABLE_PROGRESS_BARS="1", TOKENIZERS_PARALLELISM="false")
        inputs = Inputs(Path(folder), options)
        for name in options.names or BENCHMARKS:
            print(f"\n{name}: {BENCHMARKS[name].__doc__}", flush=True)
            BENCHMARKS[name](inputs)
            if options.json:
                options.json.write_text(json.dumps(inputs.figures, indent=1))


if __name__ == "__main__":
    main()

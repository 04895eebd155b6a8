"""Write a checkpoint as a plain model folder with a model card, and optionally push it to the Hub."""

from training import RunError, command
from training.run.checkpoints import find_checkpoint
from training.run.export import export

from .jobs import job_of, parser_for, split_overrides


def main() -> None:
    parser = parser_for("export", __doc__)
    parser.add_argument("checkpoint", help="a checkpoint folder, or a run folder for its newest")
    parser.add_argument(
        "words",
        nargs="*",
        metavar="OUTPUT | key=value",
        help="default: the run's export/. Overrides such as model.lora.export=adapter",
    )
    parser.add_argument(
        "--push", metavar="OWNER/NAME", help="upload to this Hub repository, with the token of `hf auth login`"
    )
    parser.add_argument("--public", action="store_true", help="make a new repository public")
    arguments = parser.parse_intermixed_args()
    outputs, overrides = split_overrides(arguments.words)
    if len(outputs) > 1:
        parser.error("give at most one output folder")
    checkpoint = find_checkpoint(arguments.checkpoint)
    if checkpoint is None:
        raise RunError(f"{arguments.checkpoint} is neither a checkpoint nor a run folder that has one")
    job = job_of(checkpoint.state["config"], arguments.job, arguments.checkpoint)
    config = job.config_from(checkpoint.state["config"], overrides)
    folder = export(job.build(config, checkpoint).model, checkpoint, *outputs)
    if arguments.push:
        from huggingface_hub import HfApi

        try:
            repository = HfApi().create_repo(arguments.push, private=not arguments.public, exist_ok=True)
            HfApi().upload_folder(repo_id=repository.repo_id, folder_path=folder)
        except Exception as error:
            if not type(error).__module__.startswith(("huggingface_hub", "http")):
                raise
            raise RunError(
                f"{folder} is written, but the Hub did not take it: {error}. Has `hf auth login` been run?"
            ) from None
        print(f"pushed to {repository}")


if __name__ == "__main__":
    command(main)

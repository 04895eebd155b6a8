"""The weights and state with which a launch starts: a checkpoint's, those of `init_from`, or the model's own."""

import logging
from functools import partial

from .errors import RunError
from .protocols import Model
from .run.base import Base, LeftOut, fingerprints
from .run.checkpoints import Checkpoint, checkpoint_key, find_checkpoint, model_tensors
from .run.folder import Run
from .run.tensors import load_tensors, stored_shapes
from .step import Stepper

log = logging.getLogger("triptych")


def start(run: Run, model: Model, steps: int) -> tuple[Stepper, LeftOut]:
    """Put a model that was just built on its devices, with its optimizers, and load what it starts from."""
    init_from = None if run.checkpoint else run.config.init_from
    earlier = run.ranks.on_main(lambda: find_checkpoint(init_from)) if init_from else None
    base = _pin_base(run, model, run.checkpoint or earlier)
    if init_from and not earlier:
        model.load_export(init_from)
        base = base.without(_replaced_weights(run, model, base))

    stepper = Stepper(model, run.config, run.layout, run.ranks, steps)
    if run.checkpoint:
        _resume(stepper, run.checkpoint)
        log.info("resuming from %s", run.checkpoint.path)
    elif earlier:
        earlier.load_stored_weights(model, strict=False)
        stepper.restart_ema()
    trained = {checkpoint_key(name) for name, parameter in model.named_parameters() if parameter.requires_grad}
    return stepper, LeftOut(base.without(trained), model_tensors(model), run.ranks)


def _pin_base(run: Run, model: Model, checkpoint: Checkpoint | None) -> Base:
    """Refuse another base than the checkpoint's, and find the frozen weights that will still be the base's."""
    tensors = model_tensors(model)
    stored = stored_shapes(checkpoint.path) if checkpoint else {}
    origins = {key: origin for key, origin in _frozen_as_loaded(run, model).items() if key not in stored}
    wanted = origins.keys() | (checkpoint.base.left_out if checkpoint else set())
    found = fingerprints({key: tensor for key, tensor in tensors.items() if key in wanted}, run.ranks)
    if checkpoint:
        checkpoint.base.check(found, checkpoint.path)
    base = Base(model.base_revisions())
    for key in sorted(origins.keys() & found.keys()):
        base.fingerprints.setdefault(origins[key], {})[key] = found[key]
    return base


def _frozen_as_loaded(run: Run, model: Model) -> dict[str, str]:
    if run.config.checkpoint.frozen_weights:
        return {}
    return {
        checkpoint_key(name): origin
        for name, origin in model.base_weights().items()
        if not model.get_parameter(name).requires_grad or not run.config.optimizer.rate(model.part_of(name))
    }


def _replaced_weights(run: Run, model: Model, base: Base) -> set[str]:
    left_out = base.left_out
    found = fingerprints({key: tensor for key, tensor in model_tensors(model).items() if key in left_out}, run.ranks)
    return {key for weights in base.fingerprints.values() for key, value in weights.items() if found.get(key) != value}


def _resume(stepper: Stepper, checkpoint: Checkpoint) -> None:
    stepper.check_edits(checkpoint.state["config"])
    stored, left_out = stored_shapes(checkpoint.path), checkpoint.base.left_out
    weights = {key: tensor for key, tensor in model_tensors(stepper.model).items() if key not in left_out}
    optional = tuple(f"model.{name}." for name in stepper.model.training_only)
    if added := [key for key in weights if key.startswith(optional) and key not in stored]:
        log.info("%d tensors that the checkpoint lacks start fresh, such as %s", len(added), added[0])
        weights = {key: tensor for key, tensor in weights.items() if key not in added}
    if misfits := [key for key, tensor in weights.items() if stored.get(key) != tensor.shape]:
        raise RunError(f"{checkpoint.path} does not fit this model: {', '.join(misfits[:8])}")
    load = partial(load_tensors, folder=checkpoint.path, group=stepper.ranks.host)
    load(weights)
    stepper.restore_state(stored, load)

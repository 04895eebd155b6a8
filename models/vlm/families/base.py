"""What the task needs to know of a model family. The defaults fit a plain one, where a tower's output takes the
place of placeholder tokens in an ordinary decoder.

`host` holds flat `input_ids`, their `lengths` and the `media` that stay on the host. A family sees plain samples only:
the task corrects the positions of shared prompts.
"""

import re
from collections.abc import Callable
from typing import Any

import torch

from ...task import ModelError
from ..attention import use_segments
from ..inputs import IMAGE, VIDEO, Inputs, merged, normalised, places_of, send


class Family:
    decoders: tuple[str, ...] | None = None  # for a family that takes any language model: those that run flat rows
    layer_types: tuple[str, ...] = ("full_attention",)  # the kinds of layer that run flat rows
    generates_from_features = True  # whether the stock model can take embeddings in place of tokens and pixels

    def why_not_flat(self, config: Any) -> str | None:
        """The reason why this model must train on padded rows, if there is one."""
        text = config.get_text_config()
        if others := set(getattr(text, "layer_types", None) or ()) - set(self.layer_types):
            return f"its {', '.join(sorted(others))} layers would not stop at a sample's end"
        if getattr(text, "sliding_window", None) and not getattr(text, "layer_types", None):
            return "its attention has a sliding window"
        if self.decoders and text.model_type not in self.decoders:
            return f"flat rows have not been shown exact for {config.model_type} with {text.model_type}"
        return None

    def part_of(self, name: str) -> str:
        """The part of a stock parameter or module."""
        if re.search("merger|connector|projector|image_newline", name):
            return "connector"
        return "vision" if re.search("visual|vision", name) else "language"

    def prepare(self, model: Any, flat: bool) -> None:
        """Change the freshly loaded model. Its weights must keep their names and shapes."""
        if flat:
            use_segments(model.get_decoder().config)

    def normalised(self, model: Any, pixels: torch.Tensor, statistics: torch.Tensor) -> torch.Tensor:
        """The recipe's uint8 pixels as the tower takes them."""
        return normalised(pixels, statistics, None)

    def positions(self, model: Any, host: Inputs) -> torch.Tensor:
        """The decoder's `position_ids` for the samples end to end, (..., 1, T), on the host."""
        return torch.cat([torch.arange(length) for length in host["lengths"]])[None]

    def features(self, model: Any, host: Inputs, media: list[Inputs]) -> Any:
        """Run the tower and the connector. Here the result is (tokens, width) for each kind of token."""
        images = merged([each for each in media if "pixel_values" in each])
        clips = [each["pixel_values_videos"] for each in media if "pixel_values_videos" in each]
        parts = {
            IMAGE: list(model.base_model.get_image_features(**images).pooler_output) if images else [],
            VIDEO: [part for clip in clips for part in self.clip_features(model, clip)],
        }
        return {kind: torch.cat([part.flatten(0, -2) for part in found]) for kind, found in parts.items() if found}

    def clip_features(self, model: Any, clip: torch.Tensor) -> list[torch.Tensor]:
        return list(model.base_model.get_video_features(clip).pooler_output)

    def flat_inputs(self, model: Any, host: Inputs, embeds: torch.Tensor, features: Any) -> Inputs:
        """The decoder's arguments, from the tokens' embeddings, (T, width), and the result of `features`."""
        embeds = self.with_features(model, host["input_ids"], embeds, features)
        return {"inputs_embeds": embeds, "position_ids": self.positions(model, host)}

    def with_features(self, model: Any, ids: torch.Tensor, embeds: torch.Tensor, features: Any) -> torch.Tensor:
        for kind, values in features.items():
            places = send(places_of(model.config, ids, kind), embeds.device)
            embeds = embeds.index_copy(0, places, values.to(embeds.dtype))
        return embeds

    def media_of(
        self, model: Any, host: Inputs, media: list[Inputs], examples: list[int]
    ) -> tuple[Inputs, list[Inputs]]:
        """The host's and the device's media of these examples, in this order. An example may come more than once."""
        owned = list(zip(host["media_owners"], media, strict=True))
        return host["media"], [each for example in examples for owner, each in owned if owner == example]

    def patch_counts(self, model: Any, host: Inputs, media: list[Inputs]) -> list[int]:
        """For MFU: the length of each sequence that the tower attends over."""
        patch = getattr(getattr(model.config, "vision_config", None), "patch_size", None)
        counts: list[int] = []
        for each in media:
            for name, pixels in each.items():
                if name.startswith("pixel_values") and pixels.ndim > 3 and isinstance(patch, int):
                    counts += [(pixels.shape[-2] // patch) * (pixels.shape[-1] // patch)] * pixels.shape[:-3].numel()
        return counts

    def __call__(self, model: Any, host: Inputs, embeds: torch.Tensor, media: list[Inputs]) -> Inputs:
        return self.flat_inputs(model, host, embeds, self.features(model, host, media))


class Unlisted(Family):
    """Any other model of transformers trains on padded rows, through its stock forward."""

    def why_not_flat(self, config: Any) -> str | None:
        return f"flat rows have not been shown exact for {config.model_type}"

    def positions(self, model: Any, host: Inputs) -> torch.Tensor:
        if hasattr(model.base_model, "get_rope_index"):
            raise ModelError(
                f"{model.config.model_type} has positions of its own kind: to sample from it, "
                "give it a family in models/vlm/families"
            )
        return super().positions(model, host)


class FromFunction(Family):
    """A family given as one function of `(model, host, embeds, media)` that returns the decoder's arguments."""

    generates_from_features = False

    def __init__(self, function: Callable[..., Inputs]) -> None:
        self.function = function

    def features(self, model: Any, host: Inputs, media: list[Inputs]) -> Any:
        return media

    def flat_inputs(self, model: Any, host: Inputs, embeds: torch.Tensor, features: Any) -> Inputs:
        return self.function(model, host, embeds, features)

"""A row to tokens, labels and pixels; and examples to one flat row. data/recipes/batch.py lists the fields.

The steps, a file each: dialects/ reads the row into a conversation, loading.py decodes its media, boxes.py writes its
boxes, dialogues.py chooses prompts and answers, sequences.py makes labelled tokens, and trees.py shares their prefix.
"""

import logging
import random
from collections import UserDict
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ...errors import BadSample
from ...sample import Sample
from ..base import Batch, Example, Recipe
from ..batch import VLMExample
from ..masking import IGNORED
from .boxes import has_boxes, write_boxes
from .chat import Chat
from .conversation import Conversation, Turn, media_of
from .dialects import read_conversation
from .dialogues import Dialogue, answer_dialogues, asks_separately, pair_dialogues, question_dialogues, with_prompt
from .families import family_for
from .idle import idle_in_config, idle_in_rows
from .loading import MediaLoader
from .preview import preview, thumbnail
from .sequences import Pixels, RowEncoder
from .settings import Reads, VLMData
from .trees import Tree, grow_trees

log = logging.getLogger("triptych")
_PROMPT_FIELDS = ("prompt_ids", "prompt_length", "question", "references", "choices", "scores", "box_frames")


class VLMRecipe(Recipe):
    def __init__(self, config: VLMData, processor: Any, reads: Reads = "answers", prompt: str | None = None) -> None:
        """`reads` says what the objective needs: `answers` to imitate, chosen and rejected `pairs`, or only `prompts`
        to generate from. With `prompts`, a `prompt` takes the place of the rows' own questions.
        """
        if prompt is not None and reads != "prompts":
            raise ValueError('a prompt needs reads="prompts"')
        self.config, self.processor, self.reads, self.prompt = config, processor, reads, prompt
        self.token_budget, self.max_length = config.pack_tokens, config.longest_example
        self.shuffles_media = config.val_control == "shuffle_media"
        self.chat, self.family = Chat(processor, config.enable_thinking), family_for(processor, config)
        self._warned: set[tuple[str, str]] = set()
        for warning in idle_in_config(config, reads, self.chat, self.family):
            log.warning("%s", warning)

    def examples(self, sample: Sample, rng: random.Random, train: bool) -> list[Example]:
        return self._examples(sample, rng, train, None)

    def shuffled_examples(self, sample: Sample, others: Iterator[Sample], rng: random.Random) -> list[Example]:
        return self._examples(sample, rng, False, others)

    def collate(self, examples: list[Example]) -> Batch:
        media, layout = self.family.collate([inputs for example in examples for inputs in example["inputs"]])
        host = {
            "input_ids": torch.from_numpy(np.concatenate([example["input_ids"] for example in examples])),
            "labels": torch.from_numpy(np.concatenate([example["labels"] for example in examples])),
            "lengths": [len(example["labels"]) for example in examples],
            "branches": [example["branches"] for example in examples],
            "media": layout,
            "media_owners": [index for index, example in enumerate(examples) for _ in example["inputs"]],
            "pack_tokens": self.token_budget,
        }
        if "prompt_ids" in examples[0]:
            host |= {name: [example[name] for example in examples] for name in _PROMPT_FIELDS}
            host["control_ids"] = sorted(self.chat.vocabulary.control_ids)
            host["thumbnails"] = [thumbnail(example["shown"]) for example in examples]
        return {"host": UserDict(host), "media": media, "rows": [example["row"] for example in examples]}

    def length(self, sample: Sample) -> float:
        conversation, config = self._read(sample), self.config.for_source(sample.config)
        turns = conversation.turns + conversation.rejected
        captions = [len(caption) for caption in conversation.captions] or [0]
        characters = sum(len(turn.text) + len(turn.reasoning) for turn in turns)
        characters += sum(captions) if config.captions == "all" else max(captions)
        return characters / 4 + sum(256 if item.kind == "image" else 64 * config.frames for item in media_of(turns))

    def preview(self, example: Example) -> dict[str, Any]:
        titles = ["chosen", "rejected"] if self.reads == "pairs" else []
        return preview(example, self.chat.vocabulary, self.family, titles)

    def idle_settings(self, samples: list[Sample]) -> list[str]:
        return list(idle_in_rows(samples))

    def _read(self, sample: Sample) -> Conversation:
        return read_conversation(sample, needs_answer=self.reads != "prompts")

    def _examples(
        self, sample: Sample, rng: random.Random, train: bool, others: Iterator[Sample] | None
    ) -> list[Example]:
        config, conversation = self.config.for_source(sample.config), self._read(sample)
        if self.prompt is not None:
            conversation = with_prompt(conversation, self.prompt)
        loader = MediaLoader(self.family, sample, config, rng, train)
        notes: list[str] = []
        if others is not None:
            loader.swap(media_of(conversation.turns + conversation.rejected), others)
        if has_boxes(conversation) and (misfit := write_boxes(conversation, loader)):
            self._note(notes, "boxes/do_not_fit", sample, misfit)
        if conversation.rejected and self.reads == "answers":
            message = "this is a preference row, and only its chosen answer is trained. loss.objective=dpo uses both"
            self._note(notes, "preference/chosen_only", sample, message)

        encoder, draws = RowEncoder(self.chat, loader, conversation, notes), rng if train else None
        if self.reads == "prompts":
            dialogues = question_dialogues(conversation, config, draws)
            examples = [self._prompt_example(dialogue, encoder, conversation, sample) for dialogue in dialogues]
        else:
            is_pair = self.reads == "pairs"
            trees = [self._pair(conversation, encoder)] if is_pair else self._trees(conversation, encoder, draws)
            examples = [self._answer_example(tree, encoder, conversation, sample, train) for tree in trees]
        examples[0]["notes"] = notes
        return examples

    def _trees(self, conversation: Conversation, encoder: RowEncoder, rng: random.Random | None) -> list[Tree]:
        config = encoder.config
        dialogues = answer_dialogues(conversation, config, self.chat, rng, encoder.notes)
        groups = [encoder.sequences(dialogue, may_cut=config.too_long == "cut") for dialogue in dialogues]
        # Validation answers one question an example, so there each independent question needs its own.
        if rng or not asks_separately(conversation, config):
            groups = [[sequence for group in groups for sequence in group]]
        media_ids = self.chat.vocabulary.media_ids
        return [tree for group in groups for tree in grow_trees(group, media_ids, self.max_length)]

    def _pair(self, conversation: Conversation, encoder: RowEncoder) -> Tree:
        """It is never cut, which could remove what the two answers differ in."""
        dialogues = pair_dialogues(conversation, encoder.config)
        sequences = [sequence for dialogue in dialogues for sequence in encoder.sequences(dialogue, may_cut=False)]
        if len(sequences) != 2:
            raise BadSample("bad_pair", "the chat template drops reasoning from one of the answers' earlier turns")
        if sequences[0].pixels is not sequences[1].pixels:
            raise BadSample("bad_pair", "the chosen and the rejected answer have different media")
        if sequences[0].ids == sequences[1].ids:
            raise BadSample("bad_pair", "the chosen and the rejected answer are the same")
        trees = grow_trees(sequences, self.chat.vocabulary.media_ids, self.token_budget or 2 * self.max_length)
        if len(trees) > 1:
            raise BadSample("too_long", f"its prompt and two answers pass data.pack_tokens={self.token_budget}")
        return trees[0]

    def _answer_example(
        self, tree: Tree, encoder: RowEncoder, conversation: Conversation, sample: Sample, train: bool
    ) -> Example:
        scored = tree.sequences[0 if self.reads == "pairs" else -1]
        *prompt, answer = scored.turns
        example = self._example(*tree.flat(), scored.pixels, prompt, answer, sample)
        if not train:
            example |= self._prompt_fields(encoder.prompt(prompt)[0], answer, example, conversation, sample)
            example["prompt_length"] = scored.last_answer
        return example

    def _prompt_example(
        self, dialogue: Dialogue, encoder: RowEncoder, conversation: Conversation, sample: Sample
    ) -> Example:
        """The dialogue in front of its last trained answer, or all of it if it ends with a question."""
        prompt, answer = dialogue, None
        if dialogue[-1].role == "assistant":
            answers = [index for index, turn in enumerate(dialogue) if turn.role == "assistant"]
            last = max(answers, key=lambda index: (dialogue[index].train, index))
            prompt, answer = dialogue[:last], dialogue[last] if dialogue[last].train else None
        ids, pixels = encoder.prompt(prompt)
        example = self._example(ids, [IGNORED] * len(ids), [], pixels, prompt, answer, sample)
        return example | self._prompt_fields(ids, answer, example, conversation, sample)

    def _example(
        self, ids: list[int], labels: list[int], branches: list[int],
        pixels: Pixels, prompt: list[Turn], answer: Turn | None, sample: Sample,
    ) -> Example:  # fmt: skip
        example: VLMExample = {
            "input_ids": ids,
            "labels": labels,
            "branches": branches,
            "inputs": pixels.inputs,
            "shown": pixels.shown,
            "question": next(turn.text for turn in reversed(prompt) if turn.role == "user"),
            "answer": self.chat.answer_text(answer) if answer else "",
            "row": sample.own_fields(),
            "counts": {"tokens": len(ids), "targets": len(ids) - labels.count(IGNORED), "answers": len(branches) or 1},
            "notes": [],
        }
        return dict(example)

    def _prompt_fields(
        self, prompt_ids: list[int], answer: Turn | None, example: Example, conversation: Conversation, sample: Sample
    ) -> dict[str, Any]:
        """What generating and scoring need. A row's listed references and choices belong to its last question."""
        is_last = answer is None or answer is conversation.turns[-1]
        listed = conversation.captions or (conversation.references if is_last else [])
        return {
            "prompt_ids": prompt_ids,
            "prompt_length": len(prompt_ids),
            "references": listed or ([example["answer"]] if example["answer"] else []),
            "choices": conversation.choices if is_last else None,
            "scores": getattr(sample.config, "scores", None),
            "box_frames": [(*self.family.box_frame(shown), *shown["size"]) for shown in example["shown"]],
        }

    def _note(self, notes: list[str], note: str, sample: Sample, message: str) -> None:
        """Count it in the run's metrics, and say it once for each source."""
        notes.append(note)
        if (sample.source, note) not in self._warned:
            self._warned.add((sample.source, note))
            log.warning(
                "source %s, sample %r: %s. Such rows are counted as %s", sample.source, sample.key, message, note
            )

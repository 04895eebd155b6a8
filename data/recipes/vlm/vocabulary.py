"""Text to token ids, with control tokens told from content.

Control tokens mark turns and media. A dataset's text must not be able to write them, so there they travel in disguise
and come out as plain text. Other special tokens, such as those around boxes, reasoning and tool calls, are content:
they get their own ids wherever they stand.
"""

import copy
import re
from collections.abc import Iterable
from typing import Any

from ...errors import BadSample

# Unicode reserves U+FDD0 to U+FDEF for a program's internal use. template.py takes its marks from there too.
_DISGUISE = "\ufdd2"
_RESERVED = re.compile("[\ufdd0-\ufdd4]")
_CONTENT_NAME = re.compile(r"box|(?<![a-z])ref(?![a-z])|quad|point|think|call|tool_response|args", re.IGNORECASE)
_CONTROL_NAME = re.compile(
    r"im[ag_]|video|vision|audio|row_\d|turn|header|end_?of|start_?of|eo[mst]|pad", re.IGNORECASE
)
# Characters a token: long text is first tried at the one, and given up at the other.
_USUAL_TOKEN, LONGEST_TOKEN = 16, 128
_SPARE_TOKENS = 64  # the last tokens of a clipped text may differ from those of the whole


class Vocabulary:
    def __init__(self, processor: Any, template: str) -> None:
        tokenizer = processor.tokenizer
        self.encoder = copy.deepcopy(tokenizer.backend_tokenizer)
        self.encoder.no_padding()
        self.encoder.no_truncation()
        added = self.encoder.get_added_tokens_decoder()
        placeholders = {getattr(processor, f"{kind}_token", None) for kind in ("image", "video")}
        named = {tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token, tokenizer.unk_token}

        def is_control(token: Any) -> bool:
            if token.content in placeholders or (token.special and token.content in named):
                return True
            if not token.special or _CONTENT_NAME.search(token.content):
                return False
            return token.content in template or bool(_CONTROL_NAME.search(token.content))

        controls = {index: token.content for index, token in added.items() if is_control(token)}
        content = {index: token.content for index, token in added.items() if index not in controls}
        self.control_ids = frozenset(controls)
        self.content_ids = frozenset(content)
        self.media_ids = frozenset(index for index, name in controls.items() if name in placeholders)
        self.controls = _any_of(controls.values())
        self._whole_tokens = _any_of(
            token.content for index, token in added.items() if token.special or index in controls
        )
        # Whether a text can be tokenized in two halves that meet at a control token.
        self.splits_cleanly = not any(token.lstrip for token in added.values())
        self._speller = copy.deepcopy(self.encoder)  # takes special tokens for ordinary text
        self._speller.add_special_tokens(sorted(controls.values()))
        self._speller.encode_special_tokens = True

    def disguise(self, text: str) -> str:
        return self.controls.sub(lambda match: _DISGUISE.join(match.group()), _RESERVED.sub("\ufffd", text))

    def decode(self, ids: Iterable[int]) -> str:
        """The text without control tokens."""
        return self.encoder.decode([token for token in ids if token not in self.control_ids], skip_special_tokens=False)

    def tokenize(self, text: str, most: int) -> tuple[list[int], list[int]]:
        """The ids, and the character at which each token ends. It may stop anywhere after `most` tokens."""
        wanted, per_token = most + _SPARE_TOKENS, _USUAL_TOKEN
        while per_token <= LONGEST_TOKEN:
            ids, ends = self._tokenize_whole(text[: wanted * per_token])
            if len(text) <= wanted * per_token or len(ids) > wanted:
                return ids, ends
            per_token *= 2
        raise BadSample("too_long", f"its text has {len(text):,} characters; the limit is {most} tokens")

    def _tokenize_whole(self, text: str) -> tuple[list[int], list[int]]:
        if _DISGUISE not in text:
            encoding = self.encoder.encode(text, add_special_tokens=False)
            return encoding.ids, [end for _, end in encoding.offsets]
        ids, ends, start = [], [], 0
        for match in [*self._whole_tokens.finditer(text), None]:
            stop = match.start() if match else len(text)
            places = [index for index in range(start, stop) if text[index] != _DISGUISE]
            encoding = self._speller.encode(text[start:stop].replace(_DISGUISE, ""), add_special_tokens=False)
            ids += encoding.ids
            ends += [places[max(0, end - 1)] + 1 for _, end in encoding.offsets]
            if match:
                ids.append(self.encoder.token_to_id(match.group()))
                ends.append(start := match.end())
        return ids, ends


def without_disguise(text: str) -> str:
    return text.replace(_DISGUISE, "")


def _any_of(names: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(names, key=len, reverse=True))))

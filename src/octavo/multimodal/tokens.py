"""The token ids that stand for images in a prompt."""

from __future__ import annotations

from octavo.config.settings import ModelSource
from octavo.errors import CheckpointError
from octavo.multimodal.processors.base import Processor
from octavo.text.tokenizer import Tokenizer


class ImageTokens:
    def __init__(self, processor: Processor, source: ModelSource, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._margin = processor.margin
        config = source.config
        size = (config.get("text_config") or config).get("vocab_size") or float("inf")
        wanted = processor.row_tokens or (processor.image_token,)
        found = {token: self._encode(token) for token in (processor.image_token, *wanted)}
        usable = [token for token in wanted if len(found[token]) == 1 and found[token][0] < size]
        stated = config.get("image_token_id", config.get("image_token_index"))
        if (
            not usable
            or len(found[processor.image_token]) != 1
            or (stated is not None and [stated] != found[wanted[0]])
        ):
            raise CheckpointError(
                f"The tokenizer does not read {wanted[0]} as the image_token_id of config.json. Use the model's own "
                "tokenizer."
            )
        self._written, self._row_token = wanted[0], usable[0]
        [self.placeholder_id], [self._row_id] = found[processor.image_token], found[self._row_token]

    def encode_image(self, text: str) -> tuple[list[int], range]:
        """The ids that replace a placeholder, and among them the span from the image's first row to its last."""
        token_ids = self._encode(text.replace(self._written, self._row_token))
        return token_ids, range(token_ids.index(self._row_id), len(token_ids) - token_ids[::-1].index(self._row_id))

    def add_margins(self, token_ids: list[int]) -> list[int]:
        """As if they had been put into the text, where they make one token with the newlines beside them."""
        if not self._margin:
            return token_ids
        result: list[int] = []
        # The newlines since the last other token, if they touch an image.
        run = ""
        for token_id in token_ids:
            if token_id == self.placeholder_id:
                run = run or self._take_newlines(result)
                result += [*self._encode(run + self._margin), token_id]
                run = self._margin
            elif run and self._is_newlines(token_id):
                run += self._tokenizer.decode([token_id])
            else:
                result += [*self._encode(run), token_id] if run else [token_id]
                run = ""
        return result + self._encode(run) if run else result

    def _take_newlines(self, token_ids: list[int]) -> str:
        run = ""
        while token_ids and self._is_newlines(token_ids[-1]):
            run += self._tokenizer.decode([token_ids.pop()])
        return run

    def _is_newlines(self, token_id: int) -> bool:
        return set(self._tokenizer.decode([token_id])) == {"\n"}

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)

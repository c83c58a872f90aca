"""How a text is embedded, or a pair scored."""

from __future__ import annotations

from dataclasses import dataclass, replace

from octavo.common import checks
from octavo.compat.constructors import refuses_keywords


@refuses_keywords(late_chunking_params="Split the text, and embed each part.")
@dataclass(kw_only=True)
class PoolingParams:
    """Pooling, normalising and the activation belong to the model, and `pooler_config` changes them.

    Args:
        truncate_prompt_tokens: Cut a longer input to this many tokens; -1 for the model's limit.
        dimensions: Keep only the start of an embedding. For models that were trained for it (Matryoshka).
        normalize: True gives an embedding a length of 1, even if the model does not. False must agree with
            `pooler_config`.
        use_activation: It must agree with `pooler_config`, where the default is True.
    """

    truncate_prompt_tokens: int | None = None
    dimensions: int | None = None
    normalize: bool | None = None
    use_activation: bool | None = None

    def __post_init__(self) -> None:
        if self.truncate_prompt_tokens is not None and self.truncate_prompt_tokens != -1:
            checks.integer("truncate_prompt_tokens", self.truncate_prompt_tokens, 1, checks.INT32_MAX)
        if self.dimensions is not None:
            checks.integer("dimensions", self.dimensions, 1, checks.INT32_MAX)
        checks.flags(self, *(name for name in ("normalize", "use_activation") if getattr(self, name) is not None))

    def clone(self) -> PoolingParams:
        return replace(self)

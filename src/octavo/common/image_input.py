"""An image of a prompt, as the model takes it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class ImageInput:
    """A prompt's images are in order of their start, and do not overlap."""

    # Covers the pixels, their shape, the processor's settings and the prompt's cache salt.
    digest: bytes
    # The span of the prompt from the first to the last image token. Idefics3 has text markers inside it.
    start: int
    length: int
    # [product of the grid, values of a patch]
    #   Qwen: Transformers' pixel_values, in which the patches of one merged token are adjacent.
    #   Idefics3: tile by tile, then row by row; a patch's values by channel, row and column. All tiles
    #   are squares of one size, so there is no padding to mask. Gemma 3 has one such tile.
    #   Gemma 4: the patches of one token are adjacent; a patch's values by row, column and channel.
    patches: NDArray[np.float32] = field(repr=False)
    # Tiles or frames, and then the rows and columns of patches in each.
    grid: tuple[int, ...]

    @property
    def end(self) -> int:
        return self.start + self.length

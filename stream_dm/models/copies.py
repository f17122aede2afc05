"""Scratch copies of some keys' state, on which a row can be scored without a trace."""

import numpy as np

from stream_dm.columns import Array
from stream_dm.models.blocks import Blocks


def copied_blocks(blocks: Blocks, slots: Array) -> Blocks:
    """New blocks, of which the one in slot i is a copy of that in `slots[i]`."""
    originals = [blocks.block(slot) for slot in slots.tolist()]
    sizes = np.array([len(block) for block in originals], np.int64)
    # The room to grow costs nothing until it is written to.
    memory = np.zeros(3 * int(sizes.sum()))
    np.concatenate(originals, out=memory[: sizes.sum()])
    copies = Blocks()
    copies.restore({"memory": memory, "sizes": sizes})
    return copies

"""Some keys' state: as scratch copies on which a row can be scored without a trace, or as all that is kept."""

import numpy as np

from stream_dm.columns import Array
from stream_dm.models.blocks import Blocks
from stream_dm.state.arrays import grown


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


def keep_blocks(blocks: Blocks, kept: Array, size: int) -> None:
    """Of `size` slots, renumbers `kept[i]` to i and frees the others. `kept` ascends."""
    state = blocks.snapshot()
    sizes = grown(state["sizes"], size)
    stays = np.zeros(len(sizes), np.bool_)
    stays[kept] = True
    blocks.restore({"memory": state["memory"][stays.repeat(sizes)], "sizes": sizes[kept]})

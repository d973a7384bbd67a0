"""Which rows of each value a strip computes and retains, and which buffer they go in.

A strip ends at some row of the LR image. Each value is computed further, by its `lead`, because
later convolutions read below their own rows. Its last `history` rows are passed to the next strip.
So no row is computed twice, and memory does not depend on the image's height.
"""

import collections
from collections.abc import Sequence
from typing import NamedTuple

from eusr_tf.program import graph
from eusr_tf.program.fusion import FusedConv
from eusr_tf.program.graph import Geometry, Operation
from eusr_tf.winograd.convolution import round_up_channels


class ValuePlan(NamedTuple):
    """The schedule of one value. `lead` and `history` count the value's own rows."""

    geometry: Geometry
    channels: int
    stored_channels: int  # Padded with zeros if a convolution reads or writes the value.
    lead: int
    history: int
    buffer_index: int  # Values whose lifetimes within a strip do not overlap share a buffer.


def plan_values(operations: Sequence[Operation]) -> list[ValuePlan]:
    """Return the plan of the LR image, and then of each operation's output."""
    output = len(operations)
    # Relative to a strip boundary: the end of the rows computed before it, and the first row that
    # is read after it.
    leads, first_rows, last_uses = {output: 0}, {output: 0}, {output: output}
    padded_values: set[int] = set()
    for value, operation in reversed(list(enumerate(operations, 1))):
        if isinstance(operation, FusedConv):
            padded_values.update((value, *operation.inputs))
        for position, source in enumerate(operation.inputs):
            first_row, lead = _map_boundary(operation, position, leads[value])
            leads[source] = max(lead, leads.get(source, lead))
            first_rows[source] = min(first_row, first_rows.get(source, first_row))
            last_uses.setdefault(source, value)

    channel_counts = [graph.INPUT_CHANNELS, *(operation.channels for operation in operations)]
    # For each layout: each buffer's index, and the last use of its current value.
    buffers: dict[object, dict[int, int]] = collections.defaultdict(dict)
    plans = []
    for value, geometry in enumerate(graph.compute_geometries(operations)):
        channels = channel_counts[value]
        stored_channels = round_up_channels(channels) if value in padded_values else channels
        candidates = buffers[geometry, channels, stored_channels]
        index = next((i for i, last_use in candidates.items() if last_use < value), value)
        candidates[index] = last_uses[value]
        history = leads[value] - first_rows[value]
        plans.append(ValuePlan(geometry, channels, stored_channels, leads[value], history, index))
    return plans


def _map_boundary(operation: Operation, position: int, row: int) -> tuple[int, int]:
    """Return two rows of the input at `position`, for a boundary at `row` of the output.

    The output rows after the boundary read from the first on, and those before it up to the second.
    """
    match operation:
        case FusedConv(weights=weights) if position == 0:
            return row - len(weights) // 2, row + len(weights) // 2
        case graph.Crop(rows=border):
            return row + border, row + border
        case graph.Pad(rows=padding):  # At either end, it reflects up to `padding` rows.
            return row - 3 * padding, row + padding
        case graph.DepthToSpace(factor=factor):
            return row // factor, -(-row // factor)
    return row, row

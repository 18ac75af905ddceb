"""The version counter of a block of memory."""

import itertools

# One counter orders all nodes and writes: a later event has a larger sequence number.
next_sequence_number = itertools.count(1).__next__


class Storage:
    """Records when memory was last written. A tensor shares its Storage with its views."""

    last_write = 0
    last_recorded_write = 0  # the last write that is itself a node of the graph

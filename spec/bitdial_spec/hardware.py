"""Sizes and limits that are built into every core. The RTL and the cost model both read them from here."""

SHORTEST_PASS = 5
"""The fewest cycles from the start of one pass to the start of the next. In this time an accumulator is read
and written back, and the pass sequencer prepares the next pass."""

BURST_BEATS = 16
"""The length of the longest burst, in beats of `Config.stream_bytes`."""

BURSTS_IN_FLIGHT = 16
"""The most bursts that can await their data or response. Reads and writes are counted separately."""

BEATS_IN_FLIGHT = 64
"""No read is issued while this many beats are outstanding. They are enough to hide the memory's latency, and
more would only make urgent reads wait behind others."""

URGENT_BYTES = 1024
"""Weights are read ahead of loads while fewer bytes than this are in the weight FIFO or on their way."""

ROWS_AHEAD = 5
"""The row unit gathers this many rows' statistics before it maps the first of those rows."""

QUEUE_INSTRUCTIONS = 8
"""The fewest instructions that each queue has room for, behind the one that is running."""


def queue_words(instruction_words: int) -> int:
    """Returns the depth in words of the FIFO that queues instructions of this length, a power of two."""
    return 1 << (QUEUE_INSTRUCTIONS * instruction_words - 1).bit_length()

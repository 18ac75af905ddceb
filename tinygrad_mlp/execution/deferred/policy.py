"""When to defer and when to compile. Every decision is by counts, so that seeds reproduce."""

from collections import Counter

# Compiling costs about as much as this many eager steps, whatever the size of the model.
COMPILE_THRESHOLD = 32
# A first call is not even recorded until it has occurred this share of that many times.
SKIPPED_SHARE = 0.8
# For a flush that follows a native one in its segment, and for a new set of live tensors.
CONTINUATION_THRESHOLD = 3
# Flushes with differing row counts in one range, before they get a padded program.
PADDING_THRESHOLD = 16
# Calls that must have run eagerly before the engine is loaded, so that a short script never does.
LOAD_THRESHOLD = 600
ELEMENTS_PER_CALL = 4096  # for that count, a large call weighs as several small ones

MAX_SEGMENT_LENGTH = 1000  # calls
MAX_READ_COUNT = 8  # reads in the middle of one graph; each recomputes the forward pass up to it
MAX_INPUT_BYTES = 2**24  # inputs are copied, and at this size eager code is bound by BLAS anyway
MAX_RECENT_COUNT = 3  # calls that are tried in turn, before a key is built for the lookup
MAX_PLAN_COUNT = 128
MAX_BACKWARD_PROGRAM_COUNT = 4  # for one lazy graph, whose results may not all reach each loss
# Beyond any of these, everything that was recorded is discarded.
MAX_CALL_COUNT, MAX_BUFFER_BYTES = 10_000, 2**28
MAX_REFUSAL_COUNT = 300  # flushes that MAX_PLAN_COUNT has left without a program

# A segment without a backward pass must save more eager ops than its flush and its copies cost.
FLUSH_COST_IN_OPS, BYTES_PER_OP = 2, 2**14
SAVE_COST_IN_OPS = 10  # in addition, if a later backward pass is to continue its graph
# A first call is no longer deferred after this many of its segments have been replayed eagerly.
# A segment that runs natively cancels several.
MAX_REPLAY_COUNT, NATIVE_CREDIT = 160, 8
# After this many new calls with no native run, nothing is recorded for a period, which doubles.
MAX_MISS_COUNT, FIRST_PAUSE_LENGTH = 1500, 20_000


class Statistics:
    """What one thread ran natively, and the reasons for which it ran something else eagerly."""

    def __init__(self) -> None:
        self.native_counts: Counter[str] = Counter()
        self.eager_counts: Counter[str] = Counter()

"""Kernels that sample from a Mersenne Twister, bit for bit as `random` does.

INPUT_0 is NumPy's MT19937 state: 624 words, followed by the index of the next word to use.
COLUMN_COUNT is the number of samples.
"""

from collections.abc import Iterator

from .instruction import CONSTANTS, INPUT_0, OUTPUT, SCRATCH
from .vector_builder import INT32, INT64, KernelBuilder, KernelValue, Pointer, Variable

STATE_WORD_COUNT, MIDDLE_OFFSET = 624, 397  # MT19937's parameters n and m
BLOCK_SAMPLE_COUNT = 512  # SCRATCH holds the words of this many samples, and one more vector
_HIGH_BITS = 2**21 - 1  # a 53-bit sample takes these bits of its first word, and all of its second


def _emit_twist(builder: KernelBuilder, state: Pointer) -> None:
    """Compute the next 624 words, with one loop for each range in which no index wraps around."""
    size, wrap_index = STATE_WORD_COUNT, STATE_WORD_COUNT - MIDDLE_OFFSET
    for start, stop in ((0, wrap_index), (wrap_index, size - 1), (size - 1, size)):
        offsets = start, (start + 1) % size, (start + MIDDLE_OFFSET) % size
        widths = 2 * builder.lanes, 1
        for i, width in builder.emit_chunk_loops(builder.make_int(stop - start), widths):
            word, next_word, middle_word = ((state + i + n).load(width) for n in offsets)
            joined = (word & 0x80000000) | (next_word & 0x7FFFFFFF)
            odd_term = ((next_word << 31) >> 31) & 0x9908B0DF
            (state + i + start).store(middle_word ^ joined.shift_right_unsigned(1) ^ odd_term)


def _emit_temper(word: KernelValue) -> KernelValue:
    """Return the generator's output for a word of its state."""
    word ^= word.shift_right_unsigned(11)
    word ^= (word << 7) & 0x9D2C5680
    word ^= (word << 15) & 0xEFC60000
    return word ^ word.shift_right_unsigned(18)


def _emit_block_loop(
    builder: KernelBuilder, sample_count: KernelValue, words_per_sample: int
) -> Iterator[tuple[KernelValue, KernelValue, Pointer]]:
    """Yield each block's first index, its sample count, and its untempered words in SCRATCH."""
    state, words = (builder.load_operand(operand, "int32").base for operand in (INPUT_0, SCRATCH))
    position = Variable((state + STATE_WORD_COUNT).load().convert(INT64))
    for start in builder.emit_range(0, sample_count, BLOCK_SAMPLE_COUNT):
        count = (sample_count - start).clamp_max(BLOCK_SAMPLE_COUNT)
        word_count, copied = count * words_per_sample, Variable(builder.make_int(0))
        with builder.emit_while(lambda: copied.value < word_count):  # noqa: B023
            with builder.emit_if(position.value >= STATE_WORD_COUNT):
                _emit_twist(builder, state)
                position.value = builder.make_int(0)
            length = (word_count - copied.value).clamp_max(STATE_WORD_COUNT - position.value)
            source, target = state + position.value, words + copied.value
            for i, width, mask in builder.emit_vector_loops(length, 4):
                (target + i).store((source + i).load(width, mask))
            position.value += length
            copied.value += length
        yield start, count, words
    (state + STATE_WORD_COUNT).store(position.value.convert(INT32))


def _emit_pair_word(pairs: Pointer, width: int, index: int) -> KernelValue:
    """Return the output at `index` in each of `width` pairs of words."""
    return _emit_temper(pairs.load(2 * width).shuffle(range(index, 2 * width, 2)))


def _emit_53_bits(pairs: Pointer, width: int) -> KernelValue:
    high, low = (_emit_pair_word(pairs, width, index).convert(INT64) for index in range(2))
    return ((high & _HIGH_BITS) << 32) | (low & 0xFFFFFFFF)


def emit_uniform(builder: KernelBuilder) -> None:
    """Sample from [0, 1), with 24 bits for a float32 and 53 for a float64."""
    out, is_double = builder.load_operand(OUTPUT).base, builder.make_vector(0).is_double
    for start, count, words in _emit_block_loop(builder, builder.column_count, 1 + is_double):
        for i, width, mask in builder.emit_vector_loops(count, 2):
            if is_double:
                bits, scale = _emit_53_bits(words + 2 * i, width), 2.0**-53
            else:
                bits, scale = _emit_temper((words + i).load(width)) & 0xFFFFFF, 2.0**-24
            (out + start + i).store(bits.convert(builder.element_type) * scale, mask)


def emit_bernoulli(builder: KernelBuilder) -> None:
    """Sample ones and zeros. CONSTANTS holds the probability of a one, multiplied by 2^53.

    The second word of a sample is tempered only if the first equals the threshold's high bits.
    """
    out = builder.load_operand(OUTPUT).base
    threshold = builder.load_operand(CONSTANTS, "int64").base.load()
    high_threshold = (threshold >> 32).convert(INT32)
    for start, count, words in _emit_block_loop(builder, builder.column_count, 2):
        for i, width, mask in builder.emit_vector_loops(count, 2):
            one = builder.make_constant(1, builder.element_type, width)
            high = _emit_pair_word(words + 2 * i, width, 0) & _HIGH_BITS
            samples = Variable((high < high_threshold).select(one, 0))
            with builder.emit_if((high == high_threshold).is_any_lane_true()):
                samples.value = (_emit_53_bits(words + 2 * i, width) < threshold).select(one, 0)
            (out + start + i).store(samples.value, mask)


def emit_permutation(builder: KernelBuilder) -> None:
    """Write a permutation of `range(COLUMN_COUNT)`, by the Fisher-Yates shuffle."""
    out, size = builder.load_operand(OUTPUT, "int64").base, builder.column_count
    for i in builder.emit_range(0, size):
        (out + i).store(i)
    for start, count, words in _emit_block_loop(builder, size - 1, 1):
        for i in builder.emit_range(0, count):
            word = _emit_temper((words + i).load()).convert(INT64) & 0xFFFFFFFF
            first = out + start + i
            second = first + word % (size - start - i)
            first_index, second_index = first.load(), second.load()
            first.store(second_index)
            second.store(first_index)

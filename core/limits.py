"""Size limits, checked before memory is allocated for an input. All are far above real data."""

from viewgrain.core.errors import Undecodable

MAX_PIXELS = 2**28
MAX_UNPACKED_ARRAY_BYTES = 2**33
MAX_MEMBER_BYTES = 2**30
MAX_JSON_BYTES = 2**30
# Levels of lists, tuples and dicts in a pickle or a stored record.
MAX_NESTING = 100
# A dataset at least this long is endless: a training stream, Grain's `repeat()`, or a slice of either.
ENDLESS = 2**48


def check_pixels(height: int, width: int) -> None:
    if not 0 < height * width <= MAX_PIXELS:
        raise Undecodable(f"the picture claims {width}x{height} pixels, and the limit is {MAX_PIXELS:,}")

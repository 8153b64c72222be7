"""The words in a path that say what a file is: an image, a mask, depth or a caption."""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

from viewgrain.core.splits import snake_case

IMAGE, MASK, DEPTH = "image", "mask", "depth"
TRUTH = "truth"
"""The role of names such as `gt` or `target`: a mask in some datasets, and a photo in others."""

# If a name has words of several roles, the role listed first wins: `gtFine_color` is a mask.
_WORDS = {
    DEPTH: r"depth(_?map)?s?",
    MASK: r"masks?|label_?(train_?)?ids|instance_?ids|labels?|annotations?|anno(ts?)?|ann(_dir|s)?|semantics?"
    r"|segmentation_?(class|object)(_?aug)?|segmentations?|seg(_?map)?s?|trimaps?|mattes?|gt_?(fine|coarse)",
    TRUTH: r"gt|ground[_ -]?truths?|targets?",
    "caption": r"captions?|texts?|prompts?",
    IMAGE: r"jpegimages|left_?img\dbit|img_dir|images?|imgs?|rgb|colou?rs?|photos?|pictures?|inputs?|sat|jpe?g|png",
}
_WORD = re.compile(
    r"[-_. ]*(?:(?<![a-z])|(?<=train)|(?<=val)|(?<=test))(?:"
    + "|".join(f"(?P<{role}>{words})" for role, words in _WORDS.items())
    + ")(?![a-z])"
)
_WITHOUT_DIGITS = str.maketrans("123456789", "0" * 9)


class Part(NamedTuple):
    """One parsed component of a path: a folder's name, or a file's stem."""

    role: str | None
    words: frozenset[str]
    rest: str
    """The name without its role words, in lower case."""


@functools.lru_cache(maxsize=4096)
def _words_in(shape: str) -> tuple[str | None, frozenset[str], tuple[slice, ...]]:
    """Returns the role, the role words and the slices between them, for a name whose digits are all zeroed.

    Most of a dataset's names differ only in digits, so they share one cached result.
    """
    matches = list(_WORD.finditer(shape))
    role = next((role for role in _WORDS if any(match.lastgroup == role for match in matches)), None)
    edges = [0, *(edge for match in matches for edge in match.span()), None]
    return role, frozenset(m[0].strip("-_. ") for m in matches), tuple(map(slice, edges[::2], edges[1::2]))


def part(name: str) -> Part:
    text = name if name.islower() or name.isdigit() else snake_case(name).lower()
    role, words, between = _words_in(text.translate(_WITHOUT_DIGITS))
    return Part(role, words, ("".join(map(text.__getitem__, between)) if words else text).strip("-_. "))


def stem(name: str) -> str:
    return name.rpartition("/")[2].rpartition(".")[0]

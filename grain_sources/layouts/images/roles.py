"""What the words in a file's path say that it holds, and which picture it goes with."""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

from viewgrain.grain_sources.layouts.splits import snake_case

IMAGE, MASK, DEPTH, CAPTION = "image", "mask", "depth", "caption"
TRUTH = "truth"
"""A mask in some datasets, and a photo in others."""
OTHER = "other"

# Where a name has several, the earliest counts: `gtFine_color` is a mask.
_WORDS = {
    OTHER: r"normals?|albedo|flow|disp|disparity",
    DEPTH: r"depth(_?map)?s?",
    MASK: r"mask_visib|masks?|label_?(train_?)?ids|instance_?ids|labels?|annotations?|annots?|ann(_dir|s)?|semantics?"
    r"|segmentation_?(class|object)(_?aug)?|segmentations?|seg(_?map)?s?|trimaps?|mattes?|gt_?(fine|coarse)",
    TRUTH: r"gt|ground[_ -]?truths?|targets?",
    CAPTION: r"captions?|texts?|prompts?",
    IMAGE: r"jpegimages|left_?img8bit|img_dir|images?|imgs?|rgb|colou?r|photos?|pictures?|inputs?|sat|jpe?g|png",
}
_WORD = re.compile(
    r"[-_. ]*(?:(?<![a-z])|(?<=train)|(?<=val)|(?<=test))(?:"
    + "|".join(f"(?P<{role}>{words})" for role, words in _WORDS.items())
    + ")(?![a-z])"
)


class Part(NamedTuple):
    """A folder's name, or a file's less its extension."""

    role: str | None
    words: frozenset[str]
    rest: str
    """Without those words, in lower case."""


def part(name: str) -> Part:
    found: dict[str, str | None] = {}

    def note(match: re.Match[str]) -> str:
        found[match[0].strip("-_. ")] = match.lastgroup
        return ""

    rest = _WORD.sub(note, snake_case(name).lower()).strip("-_. ")
    return Part(next((role for role in _WORDS if role in found.values()), None), frozenset(found), rest)


@functools.lru_cache(maxsize=1024)
def folders(path: str) -> tuple[Part, ...]:
    return tuple(map(part, path.split("/"))) if path else ()


def role_of(parts: tuple[Part, ...]) -> str | None:
    return next((role for role in _WORDS if any(each.role == role for each in parts)), None)


def stem(name: str) -> str:
    return name.rpartition("/")[2].rpartition(".")[0]


def key(name: str) -> str:
    """Equal for `images/train/7.jpg`, `train_masks/7.png` and `train/7_depth.png`."""
    parts = (*folders(name.rpartition("/")[0]), part(stem(name)))
    return "/".join(each.rest for each in parts if each.rest)

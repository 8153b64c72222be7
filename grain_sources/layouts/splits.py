"""Recognises splits in the names of files, folders and columns."""

from __future__ import annotations

import re
from collections.abc import Collection

from viewgrain.core.splits import WORDS, plain_word, snake_case

HOLDOUT = "holdout"
"""The key in a catalog's `about` for the customary `holdout=`, which applies if the dataset has no splits."""
OTHER_SPLITS = "other_splits"
"""The key in `about` for the remedy that `vg.open` gives if a held-out split shares records with a training split."""

_IN_A_NAME = re.compile(rf"(?<![a-z])({'|'.join(WORDS)})(?![a-z])", re.IGNORECASE)
_ABBREVIATIONS = {"tr": "_train", "trn": "_train", "te": "_test", "ts": "_test", "tst": "_test", "vd": "_val"}
_SHORT_WORD = re.compile(r"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))([A-Z]{2,3}|[A-Za-z][a-z]{1,2})(?![A-Za-z])")


def is_split_folder(name: str) -> bool:
    return plain_word(name) is not None or name.lower() == "trainval"


def split_in(name: str) -> str | None:
    """Returns the split that a name mentions, as in `imagenet_train-0007.tar` or `x_test`."""
    match = _IN_A_NAME.search(snake_case(name))
    return match and match[1].lower()


def mentioned_splits(path: str) -> str | None:
    """Like `split_in`, but joins all that one name mentions: SRN's `cars_train_test` is neither `train` nor `test`."""
    words = (_IN_A_NAME.findall(snake_case(name).lower()) for name in path.split("/"))
    return "_".join(dict.fromkeys(next(filter(None, words), ()))) or None


def spelled_out(paths: Collection[str]) -> dict[str, str]:
    """Maps each path of folders to itself, with words in place of abbreviated splits, as in `DUTS-TR` and `imagesTs`.

    So few letters may mean anything, so every top folder must end in one, and some but not all mean training.
    """
    tops = {path.partition("/")[0] for path in paths}
    endings = {"".join(_SHORT_WORD.findall(top)[-1:]).lower() for top in tops}
    meant = {ending: _ABBREVIATIONS.get(ending, "") for ending in endings}
    if not (all(meant.values()) and {"_train"} < set(meant.values())) or any(map(mentioned_splits, tops)):
        return dict(zip(paths, paths, strict=True))
    return {path: _SHORT_WORD.sub(lambda match: meant.get(match[0].lower(), match[0]), path) for path in paths}


def without_split(name: str) -> str:
    """Removes the split from a name: `test_set_x` and `test/x` both become `x`."""
    bare = re.sub(r"(?<![a-z])set(?![a-z])", "", _IN_A_NAME.sub("", snake_case(name), count=1))
    return re.sub(r"([_/-])[_/-]+", r"\1", bare).strip("_/-") or name

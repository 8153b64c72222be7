"""Advice on which picture layout, or which of its options, would read a file that was left unread."""

from __future__ import annotations

from collections.abc import Sequence

from viewgrain.grain_sources.layouts.pictures import roles


def for_picture(name: str, layout: str | None, other_layouts: Sequence[str]) -> str:
    """Returns the advice for a picture that `layout` did not read. `other_layouts` also fit the dataset."""
    if layout == "pairs" and roles.of_file(name) == roles.MASK:
        return "a mask needs a picture of its stem, and masks= chooses among several kinds by text in their paths."
    if other_layouts:
        return f"layout={other_layouts[0]!r} also fits."
    return "layout='pictures' reads every picture, and nothing else."


def for_other_file(name: str, layout: str | None, is_beside_picture: bool, may_be_table: bool) -> str | None:
    """Returns the advice for an array or annotation that `layout` did not read, or None if no layout here would."""
    ending = name.rpartition(".")[2].lower()
    is_mask_or_depth = ending in ("exr", "npy") and roles.of_file(name) in (roles.MASK, roles.DEPTH)
    if is_mask_or_depth and layout in ("pictures", "class_folders"):
        return "layout='pairs' reads masks and depth that are named like their pictures."
    if is_beside_picture and ending in ("txt", "caption", "json", "npy", "cls"):
        return f"layout={'webdataset' if ending in ('npy', 'cls') else 'captions'!r} reads them as fields."
    # Reading a table would drop the masks of pairs, and a text file beside class folders seldom holds labels.
    takes_table = layout not in (None, "pairs") and (layout, ending) != ("class_folders", "txt")
    if may_be_table and takes_table and ending in ("txt", "csv", "tsv", "jsonl"):
        return f"if it is a table of the pictures, label_file={name!r} reads it."
    return None

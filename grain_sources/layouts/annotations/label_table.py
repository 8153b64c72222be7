"""Decides which of a table's columns are labels, and which are fields."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from viewgrain.core.errors import DataError
from viewgrain.grain_sources.files.names import is_picture
from viewgrain.grain_sources.layouts.annotations import cells
from viewgrain.grain_sources.layouts.annotations.cells import Label
from viewgrain.grain_sources.layouts.annotations.listing import KEY, LABEL_TITLES, Listing, plain, titled_key
from viewgrain.grain_sources.layouts.annotations.table import NUMBER

METADATA = ("metadata.jsonl", "metadata.csv")
Column: TypeAlias = int | str | Sequence[str] | None
CHOOSE = "Pass label_column=, a title or from 0, or a list of the titles of columns of 0 and 1."


class Contents(NamedTuple):
    """What a table says of its pictures, row by row."""

    listing: Listing
    labels: list[Label]
    """Empty if it has none."""
    flags: list[str]
    """The classes in the order of their columns, if each has one."""
    fields: Mapping[str, int]
    """The columns that become fields, by name."""
    candidates: list[int]
    """The columns that could be the label, if it is unclear which is."""

    @property
    def has_text(self) -> bool:
        """Whether it has captions, or names further pictures."""
        columns = self.listing.table.columns
        return any(name.endswith(f"_{KEY}") or cells.is_free_text(name, columns[i]) for name, i in self.fields.items())

    @property
    def unclear(self) -> str:
        table = self.listing.table
        found = [table.titles[i] if table.titles else table.columns[i][0][:40] for i in self.candidates]
        return f"it is unclear which column of {found} is the label"


def is_metadata(listing: Listing) -> bool:
    """Returns whether this is Hugging Face's kind of table, all of whose columns are fields."""
    is_named = listing.file.rpartition("/")[2] in METADATA or listing.table.values is not None
    return is_named and titled_key(listing.table) is not None


def read(listing: Listing, column: Column, classes: Collection[str], has_classes: bool) -> Contents:
    """Finds a table's labels and fields.

    Args:
        column: The labels' column by title or from 0, or the titles of columns of 0 and 1, if the user chose.
        classes: The names of the tree's class folders.
        has_classes: Whether the table's own pictures are in those. A label then needs a title, or to name them.
    """
    table, key = listing.table, listing.key
    titles, columns, is_whole = table.titles, table.columns, is_metadata(listing)
    if key is not None and not titles and len(columns) == 1 and NUMBER.fullmatch(columns[0][0]):
        listing, key = listing._replace(key=None, found=[]), None  # Distinct labels, and not the pictures' numbers.
    others = [i for i in range(len(columns)) if i != key and (any(columns[i]) or is_whole)]
    named = {titles[i]: i for i in others if titles and titles[i]}
    texts = {title: i for title, i in named.items() if cells.is_free_text(title, columns[i])}
    free = [i for i in others if not (listing.stated and i == listing.stated[0])]
    if titles:  # Row numbers are no labels, unless there is nothing else.
        free = [i for i in free if titles[i] and not _counts_rows(columns[i])] or free

    def flagged(chosen: Sequence[int]) -> Contents:
        labels = cells.flagged({titles[i]: columns[i] for i in chosen}, table.lines, table.where)
        return Contents(listing, labels, [titles[i] for i in chosen], named if is_whole else texts, [])

    def labelled(i: int, names: Sequence[str] | None = None) -> Contents:
        has_names = key is not None
        labels = cells.labels(names or columns[i], table.lines, table.where, has_names or bool(titles), has_names)
        # Remarks on a few rows would make odd records of the others.
        fields = named if is_whole else {title: j for title, j in texts.items() if j != i and all(columns[j])}
        fields = {title: j for title, j in fields.items() if j != i or title.lower() != "label"}
        return Contents(listing, labels, [], fields, [])

    if column is not None:
        wanted = [column] if isinstance(column, int | str) else list(column)
        chosen = [next((i for i in others if each == i or _is_titled(titles, i, each)), -1) for each in wanted]
        if -1 in chosen or not (chosen and (titles or isinstance(column, int))):
            cause = f"the column of labels is absent or empty: its columns are {titles or len(columns)}"
            raise AbsentColumn(table.where, cause, "Check the file, and label_column=.")
        return labelled(chosen[0]) if isinstance(column, int | str) else flagged(chosen)

    possible = [i for i in others if key is None or _may_label(listing, i)]
    if titled := [i for title in LABEL_TITLES for i in possible if _is_titled(titles, i, title)]:
        return labelled(titled[0])
    for i in free if classes else ():  # ImageNet's solutions have boxes after the class.
        firsts = [cell if cell in classes else cell.partition(" ")[0] for cell in columns[i]]
        if all(name in classes and not NUMBER.fullmatch(name) for name in set(firsts)):
            return labelled(i, firsts)
    rest = [i for i in free if i not in texts.values()]
    if titles and len(rest) > 1 and not has_classes and all(cells.are_mostly_flags(columns[i]) for i in rest):
        try:
            return flagged(rest)
        except DataError:
            if not is_whole:
                raise
    if not titles and key is not None and len(free) == 1 and cells.is_free_text("", columns[free[0]]):
        return Contents(listing, [], [], {"text": free[0]}, [])
    candidates = [] if has_classes else [i for i in free if i in possible]
    if candidates[:1] == free[:1] != [] and (len(free) == 1 or (not titles and _is_first(listing, free))):
        return labelled(free[0])
    return Contents(listing, [], [], named, [] if is_whole else candidates)


class AbsentColumn(DataError):
    """A table lacks the column that `label_column=` names."""


def _is_titled(titles: list[str], i: int, title: int | str) -> bool:
    return bool(titles) and isinstance(title, str) and plain(titles[i]) == plain(title)


def _counts_rows(column: Sequence[str]) -> bool:
    return len(column) > 2 and all(cells.as_integer(cell) == row for row, cell in enumerate(column))


def _may_label(listing: Listing, i: int) -> bool:
    title, column = "".join(listing.table.titles[i : i + 1]), listing.table.columns[i]
    is_id = plain(title) not in LABEL_TITLES and len(column) > 20 and len(set(column)) > 0.9 * len(column)
    is_file = title.endswith(KEY) or is_picture(column[0]) or column[0].endswith((".xml", ".txt", ".json"))
    return cells.may_be_classes(title, column) and not (is_id or is_file)


def _is_first(listing: Listing, others: Sequence[int]) -> bool:
    """Returns whether the first of several untitled columns is the label, as SURF has it."""
    first, second = (listing.table.columns[i] for i in others[:2])
    if listing.key is None:
        return not (_counts_rows(first) and (NUMBER.fullmatch(second[0]) or 1 < len(set(second)) < len(second)))
    return not (NUMBER.fullmatch(first[0]) and NUMBER.fullmatch(second[0]))

"""One picture's XML, as Pascal VOC, ImageNet and labelImg write it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple
from xml.etree import ElementTree

from viewgrain.core.arrays import Size
from viewgrain.core.errors import DataError
from viewgrain.core.text import decode_text

_CODE_PAGE = re.compile(rb"""\s*<\?xml[^>]{0,99}encoding\s*=\s*["'](?!utf)([\w.-]+)""", re.IGNORECASE)


class Annotation(NamedTuple):
    size: Size = (0, 0)
    names: Sequence[str] = ()
    boxes: Sequence[Sequence[float]] = ()
    difficult: Sequence[bool] = ()
    fault: str = ""


def parsed(data: bytes, encoding: str | None = None) -> Annotation:
    """Never raises: what is wrong with the file is its `fault`."""
    try:
        # Expat knows no code page of several bytes a character, such as GBK, so it is given text.
        declared = _CODE_PAGE.match(data)
        text = data.decode(declared[1].decode()) if declared else decode_text(data, "", encoding)
        if "<!ENTITY" in text:
            raise ValueError("it defines entities")
        if (root := ElementTree.fromstring(text.lstrip())).tag != "annotation":
            raise ValueError(f"its root is <{root.tag[:80]}>, and not <annotation>")
        height, width = (max(round(_number(root, f"size/{side}", "0")), 0) for side in ("height", "width"))
        objects = root.findall("object")  # A person's parts lie further down.
        names = [each.findtext("name", "").strip() for each in objects]
        if "" in names:
            raise ValueError(f"object {names.index('') + 1} has no <name>")
        difficult = [each.findtext("difficult", "").strip().lower() in ("1", "1.0", "true") for each in objects]
        return Annotation((height, width), names, list(map(_box, objects)), difficult)
    except ElementTree.ParseError as error:
        return Annotation(fault=f"it is not valid XML ({error})")
    except DataError as error:
        return Annotation(fault=f"{error.cause}, and encoding= gives its code page")
    except (ValueError, LookupError) as error:
        return Annotation(fault=str(error))


def _box(each: ElementTree.Element) -> tuple[float, ...]:
    """The file counts the first and the last pixel from 1, though some tools start at 0."""
    left, top, right, bottom = corners = [_number(each, f"bndbox/{side}") for side in ("xmin", "ymin", "xmax", "ymax")]
    if right < left or bottom < top:
        raise ValueError("a box ends before it starts: {:g}, {:g}, {:g}, {:g}".format(*corners))
    return max(left - 1, 0), max(top - 1, 0), max(right, 0), max(bottom, 0)


def _number(element: ElementTree.Element, path: str, default: str = "") -> float:
    text = element.findtext(path, "").strip() or default
    if not (re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", text[:64]) and abs(float(text)) < 2**30):
        raise ValueError(f"its <{path}> is {text[:40]!r}, and not a number of pixels" if text else f"it lacks <{path}>")
    return float(text)

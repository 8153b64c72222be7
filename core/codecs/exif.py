"""The EXIF orientation tag.

It is read directly, because Pillow's parser holds the GIL for about as long as all the rest of a sample takes, and
warns about damage in tags that do not matter here.
"""

import struct

PREFIX = b"Exif\0\0"
ORIENTATION = 0x0112
_INTEGER_FORMATS = {3: "H", 4: "I"}


def orientation(exif: bytes) -> int:
    """Returns the orientation in an EXIF block, from 1 to 8. It is 1 if the tag is absent, invalid or unreadable."""
    tiff = exif.removeprefix(PREFIX)
    order = "<" if tiff.startswith(b"II") else ">"
    try:
        (directory,) = struct.unpack_from(order + "I", tiff, 4)
        (count,) = struct.unpack_from(order + "H", tiff, directory)
        for entry in range(directory + 2, directory + 2 + 12 * count, 12):
            tag, kind = struct.unpack_from(order + "HH", tiff, entry)
            if tag == ORIENTATION and kind in _INTEGER_FORMATS:
                (value,) = struct.unpack_from(order + _INTEGER_FORMATS[kind], tiff, entry + 8)
                return int(value) if 1 <= value <= 8 else 1
    except struct.error:
        pass
    return 1

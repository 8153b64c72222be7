"""Recognises formats that cannot be read, at least where they are, so that a valid file is not called damaged."""

from __future__ import annotations

import contextlib
import re
import zlib

_OWN_SOURCE = "Load it with its own library, and give its records to vg.convert."
_EXTRACT = "Extract it, and open the folder."
_BY_ITSELF = "Extract it if it is in an archive, and open the file itself."
_ARRAYS = "If it has a row for each record, open the file itself. If it is one record, give vg.convert a list of them."
_BY_SIGNATURE = {
    rb"PK\x03\x04.{26}[^\0]*\.npy": ("a NumPy archive", _ARRAYS),
    rb"PAR1": ("a Parquet file", _BY_ITSELF),
    rb"ARROW1|\xff{4}.{4}\x10\0\0\0": ("an Arrow file", _BY_ITSELF),
    rb"\x93NUMPY": ("a NumPy array", _ARRAYS),
    rb"\x80[\x02-\x05]": ("a pickle", _OWN_SOURCE),
    rb".{8}\{\"[^\0]*data_offsets": ("a safetensors file", _OWN_SOURCE),
    rb"SQLite format 3": ("an SQLite database", _OWN_SOURCE),
    rb"\x0a\x23\xd7\xce": ("an MXNet RecordIO file", _OWN_SOURCE),
    rb"\0\0\x08[\x01\x03]": ("an IDX file, as MNIST's", _OWN_SOURCE),
    rb".{344}n[i+]1\0": ("a NIfTI volume", _OWN_SOURCE),
    rb".{128}DICM": ("a DICOM file", _OWN_SOURCE),
    rb"CDF[\x01\x02]|\x0e\x03\x13\x01": ("a netCDF 3 or HDF4 file", _OWN_SOURCE),
    rb"MATLAB 5": ("a MATLAB 5 file", "Save it with -v7.3."),
    rb"MATLAB 7": ("a MATLAB 7.3 file", "Open the file itself."),
    rb"Rar!": ("a RAR archive", _EXTRACT),
    rb"7z\xbc\xaf": ("a 7-Zip archive", _EXTRACT),
    rb"\x04\x22\x4d\x18": ("compressed with LZ4", "Run unlz4 on it first."),
    rb"\x28\xb5\x2f\xfd": ("compressed with Zstandard, and has no random access", "Run unzstd on it first."),
    rb".{4}ftyp(hei|hev|mif1|msf1)": ("a HEIC picture", "Save the pictures as JPEG or PNG."),
    rb".{4}ftyp(?!avi)|\x1a\x45\xdf\xa3|RIFF.{4}AVI ": ("a video", "Extract its frames as pictures."),
    rb"\x76\x2f\x31\x01": (
        "an EXR, which may be colour or depth",
        "Say which in a layout of your own, with vg.register_layout.",
    ),
    rb"version https://git-lfs": ("a Git LFS pointer, not the data", "Run `git lfs pull`."),
    rb"(?i)\s*<(!doctype )?html": ("a web page, not the data", "Fetch the file that the page offers."),
}
_BY_EXTENSION = {
    ".pt": "a PyTorch file",
    ".pth": "a PyTorch file",
    ".beton": "an FFCV file",
    ".ldb": "part of a LevelDB",
    ".mds": "a Mosaic streaming shard",
}


def recognised(name: str, head: bytes) -> tuple[str, str] | None:
    """Returns what a file is and what to do about it, from its name and first bytes. Returns None if it is unknown."""
    if head.startswith(b"\x1f\x8b"):
        with contextlib.suppress(zlib.error):
            head = zlib.decompressobj(31).decompress(head, 512)
    by_name = ((what, _OWN_SOURCE) for ending, what in _BY_EXTENSION.items() if name.lower().endswith(ending))
    by_content = (found for signature, found in _BY_SIGNATURE.items() if re.match(signature, head, re.DOTALL))
    return next(by_name, None) or next(by_content, None)

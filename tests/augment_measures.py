"""What is measured of an augmentation, alike for ours and for the references in `benchmarks/references.py`."""

import numpy as np

SHARES = np.linspace(0.025, 0.975, 39)
# Few of a picture's values are kept: these rows and columns, the outermost among them.
KEPT = np.ix_(np.r_[0:120:13, 119], np.r_[0:150:7, 149])


def of_pixels(output, given):
    """Numbers in grey levels that move with brightness, contrast, colour, sharpness and position."""
    output = np.asarray(output, np.float32)
    red, green, blue = np.moveaxis(output, -1, 0)
    detail = abs(np.diff(green)).mean()
    return output.mean(), output.std(), abs(red - blue).mean(), detail, abs(output - given).mean()


def of_box(top, left, height, width):
    return top, left, np.sqrt(height * width), 100 * np.log(max(height, 1) / max(width, 1))


def of_changed_box(is_changed):
    rows, columns = (np.flatnonzero(is_changed.any(axis=axis)) for axis in (1, 0))
    return of_box(rows[0], columns[0], len(rows), len(columns)) if len(rows) else (0, 0, 0, 0)


def quantiles(measures):
    return np.quantile(np.array(measures, np.float64), SHARES, axis=0).astype(np.float32)

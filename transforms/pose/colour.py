"""GDR-Net's colour augmentations, configured with plain data."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import cv2
import numpy as np

from viewgrain.core.arrays import Array, Size
from viewgrain.core.fields.image import Image
from viewgrain.core.view import View
from viewgrain.transforms import colours
from viewgrain.transforms.arguments import settle
from viewgrain.transforms.augment.base import Augmentation, Change, Turns
from viewgrain.transforms.draws import permutation
from viewgrain.transforms.pose.grid import Window, working_window

_LEVELS = colours.LEVELS[:, None].repeat(3, axis=1)
_DROPOUT_CELLS_PER_PIXEL = 0.05


class Op(NamedTuple):
    """One colour operation's settings, as `AugmentColour` describes them."""

    op: str
    probability: float = 1.0
    range: tuple[float, float] = (0.0, 0.0)
    per_channel: float = 0.0

    def draw(self, rng: np.random.Generator, count: int = 1) -> Array:
        low, high = self.range
        return low + (high - low) * rng.random(count)

    def for_channels(self, rng: np.random.Generator) -> Array:
        return self.draw(rng, 3 if rng.random() < self.per_channel else 1)


_PRESETS = {
    "aae": (
        Op("dropout", 0.5, (0.2, 0.2)),
        Op("blur", 0.5, (0, 1.2)),
        Op("add", 0.5, (-25, 25), 0.3),
        Op("invert", 0.3, (0.2, 0.2), 1.0),
        Op("multiply", 0.5, (0.6, 1.4), 0.5),
        Op("multiply", 0.5, (0.6, 1.4)),
        Op("contrast", 0.5, (0.5, 2.2), 0.3),
    ),
    "lm": (
        Op("dropout", 0.4, (0.1, 0.1)),
        Op("blur", 0.5, (0, 1)),
        Op("add", 0.5, (-20, 20), 0.3),
        Op("invert", 0.4, (0.2, 0.2), 1.0),
        Op("multiply", 0.5, (0.7, 1.4), 0.8),
        Op("multiply", 0.5, (0.7, 1.4)),
        Op("contrast", 0.5, (0.5, 2.0), 0.3),
    ),
    "roi10d": (Op("roi10d", 1.0, (0.95, 1.05)),),
    "ssd": (Op("ssd", 1.0, (0.5, 1.5)),),
}


def _invert(levels: Array, op: Op, rng: np.random.Generator) -> Array:
    chances = op.for_channels(rng)
    return np.where(rng.random(len(chances)) < chances, 255 - levels, levels)


# These map each pixel value independently, so consecutive ones merge into one look-up table.
_ON_LEVELS: dict[str, Callable[[Array, Op, np.random.Generator], Array]] = {
    "add": lambda levels, op, rng: levels + np.rint(op.for_channels(rng)),
    "multiply": lambda levels, op, rng: levels * op.for_channels(rng),
    "contrast": lambda levels, op, rng: 127 + op.for_channels(rng) * (levels - 127),
    "invert": _invert,
}


def _dropout(pixels: Array, op: Op, rng: np.random.Generator, window: Window, frame: Size) -> Array:
    rows, columns = (max(3, int(_DROPOUT_CELLS_PER_PIXEL * side)) for side in frame)
    kept = (rng.random((rows, columns)) >= op.draw(rng)).astype(np.uint8)
    kept = kept.take(np.arange(window.top, window.bottom) * rows // frame[0], axis=0)
    return cv2.copyTo(pixels, kept.take(np.arange(window.left, window.right) * columns // frame[1], axis=1))


def _blur(pixels: Array, op: Op, rng: np.random.Generator, *_: Any) -> Array:
    sigma = op.draw(rng).item()
    side = max(5, int(3.3 * sigma if sigma < 3 else 2.9 * sigma)) | 1
    return pixels if sigma <= 0.001 else colours.blur(pixels, sigma, side)


def _roi10d(pixels: Array, op: Op, rng: np.random.Generator, *_: Any) -> Array:
    values: Array = pixels * np.float32(1 / 255)
    brightness, (saturation, contrast) = (5 * rng.random() - 2.5) / 255, op.draw(rng, 2).tolist()
    for step in permutation(3, rng):
        if step == 0:
            values += brightness
        elif step == 1:
            hsv = cv2.cvtColor(values, cv2.COLOR_RGB2HSV)
            hsv[..., 1] = np.minimum(hsv[..., 1] * saturation, 1)
            values = cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB)
        else:
            means = np.array(cv2.mean(values)[:3])
            values = cv2.transform(values, np.column_stack([np.eye(3) * contrast, means * (1 - contrast)]))
        values.clip(0, 1, out=values)
    return np.asarray(values * 255 + 0.5, np.uint8)


def _ssd(pixels: Array, op: Op, rng: np.random.Generator, *_: Any) -> Array:
    brightens, contrasts, saturates, turns, contrast_first = rng.random(5) < 0.5
    brightness, hue, (contrast, saturation) = 64 * rng.random() - 32, int(37 * rng.random()) - 18, op.draw(rng, 2)
    if brightens:
        pixels = _look_up(pixels, _LEVELS + brightness)
    if contrasts and contrast_first:
        pixels = _look_up(pixels, _LEVELS * contrast)
    for wanted, channel, levels in ((saturates, 1, _LEVELS * saturation), (turns, 0, (_LEVELS + hue) % 180)):
        if wanted:
            hsv = _look_up(cv2.cvtColor(pixels, cv2.COLOR_RGB2HSV), np.where(np.arange(3) == channel, levels, _LEVELS))
            pixels = cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB)
    return _look_up(pixels, _LEVELS * contrast) if contrasts and not contrast_first else pixels


_ON_PIXELS: dict[str, Callable[..., Array]] = {"dropout": _dropout, "blur": _blur, "roi10d": _roi10d, "ssd": _ssd}


def _look_up(pixels: Array, levels: Array) -> Array:
    return pixels if levels is _LEVELS else colours.look_up(pixels, levels)


@dataclass(frozen=True)
class AugmentColour(Augmentation):
    """Applies GDR-Net's colour augmentations. `field` and `shared` are as for `ColorJitter`.

    After `DynamicZoom` it computes only the region that the crop reads, and leaves the rest of the frame black. That
    gives the same crop, unless `needs_the_frame` is true.

    Attributes:
        ops: A preset ("aae", "lm", "roi10d" or "ssd"), or a list of dicts that are applied in order. Each dict has an
            `op` ("add", "multiply", "contrast", "invert", "blur", "dropout", "roi10d" or "ssd") and a `range` to draw
            its strength from. It may have its own `probability`, and for the first four `per_channel`, the chance
            that each channel gets its own draw. docs/pose.md gives the formulas.
        probability: The chance that the list is applied at all.
        synthetic_only: Whether to skip views whose `img_type` is "real".
    """

    ops: str | Sequence[Mapping[str, Any]] = "aae"
    probability: float = 1.0
    _: KW_ONLY
    synthetic_only: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.ops, str) and self.ops not in _PRESETS:
            raise ValueError(f"ops must be one of {list(_PRESETS)} or a list of dicts; got {self.ops!r}.")
        settle(self, ops=_PRESETS[self.ops] if isinstance(self.ops, str) else tuple(map(_checked, self.ops)))

    @property
    def _ops(self) -> tuple[Op, ...]:
        return self.ops  # type: ignore[return-value]

    @property
    def needs_the_frame(self) -> bool:
        """Whether the crop may depend on pixels far outside it, so that this step belongs before `DynamicZoom`.

        "roi10d" scales contrast about the mean of the region that is computed, and wide blurs read beyond that region.
        """
        return (
            any(op.op == "roi10d" for op in self._ops)
            or sum(max(1.6, op.range[1]) for op in self._ops if op.op == "blur") > 4.8
        )

    def _sample(self, sample: Mapping[str, Any], turns: Turns, change: Change | None = None) -> Mapping[str, Any]:
        if self.synthetic_only and sample.get("img_type") == "real":
            next(turns)
            return sample
        if not (isinstance(sample, View) and isinstance(image := sample[self.field], Image)):
            return super()._sample(sample, turns)
        if (rng := next(turns)) is None:
            return sample
        window, frame = working_window(sample), sample.size
        pixels = self._in_window(window.cut(image, frame), rng, window, frame)
        return sample.amended(**{self.field: window.as_image(pixels, frame, image)})

    def augmented(self, pixels: Array, rng: np.random.Generator) -> Array:
        height, width = pixels.shape[:2]
        return self._in_window(pixels, rng, Window(0, 0, width, height), (height, width))

    def _in_window(self, pixels: Array, rng: np.random.Generator, window: Window, frame: Size) -> Array:
        levels = _LEVELS
        for op in self._ops:
            if rng.random() >= op.probability:
                continue
            if op.op in _ON_LEVELS:
                levels = np.floor(_ON_LEVELS[op.op](levels, op, rng).clip(0, 255))
            else:
                pixels, levels = _ON_PIXELS[op.op](_look_up(pixels, levels), op, rng, window, frame), _LEVELS
        return _look_up(pixels, levels)


def _checked(settings: Mapping[str, Any] | Op) -> Op:
    try:
        op = settings if isinstance(settings, Op) else Op(**settings)._replace(range=settings["range"])
        low, high = np.broadcast_to(op.range, 2).astype(float).tolist()
        op = Op(op.op, float(op.probability), (low, high), float(op.per_channel))
        if op.op in _ON_LEVELS | _ON_PIXELS and low <= high and 0 <= op.probability <= 1 and 0 <= op.per_channel <= 1:
            return op
    except (TypeError, ValueError, KeyError):
        pass
    raise ValueError(
        f"A colour step has an op from {[*_ON_LEVELS, *_ON_PIXELS]}, a range (low, high), and perhaps a probability "
        f"and per_channel from 0 to 1; got {settings!r}."
    )

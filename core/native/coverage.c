/* Depth that a renderer has averaged over each pixel, with 0 for the background. */
#include "vector.h"

/* A half's bits, moved up by this much, are a double that is 2^1008 times too small. */
enum { WIDENING = 42, INFINITE_HALF = 0x7c00, SIGN = 0x8000, AT_ONCE = 16 };

static uint16_t scaled_half(uint16_t half, double factor) {
    uint64_t bits = (uint64_t)(half & ~SIGN) << WIDENING;
    if ((half & ~SIGN) >= INFINITE_HALF) return half;
    double value;
    memcpy(&value, &bits, sizeof bits);
    value *= factor;
    memcpy(&bits, &value, sizeof bits);
    bits = (bits + ((uint64_t)1 << (WIDENING - 1)) - 1 + (bits >> WIDENING & 1)) >> WIDENING; /* Ties go to even. */
    return (uint16_t)((half & SIGN) | min((int)bits, INFINITE_HALF));
}

/* Whether any of AT_ONCE RGBA pixels is neither clear nor opaque. */
INLINE bool has_outline(const uint8_t *pixels) {
    uint64_t found = 0;
    for (int i = 0; i < AT_ONCE / 2; i++) {
        uint64_t pair = little_endian(pixels + 8 * i);
        found |= pair ^ pair >> 1;
    }
    return found & 0x7f0000007f000000;
}

void vg_unblend(uint8_t *depth, int64_t depth_stride, int32_t sample_bytes, const uint8_t *rgba, int64_t rgba_stride,
                int32_t height, int32_t width) {
    for (int y = 0; y < height; y++, depth += depth_stride, rgba += rgba_stride) {
        for (ptrdiff_t from = 0; from < width; from += AT_ONCE) {
            if (from + AT_ONCE <= width && !has_outline(rgba + 4 * from)) continue;
            uint32_t outline = 0; /* A bit for each pixel, since a branch for each would be mispredicted. */
            for (int i = 0; i < AT_ONCE && from + i < width; i++)
                outline |= (uint32_t)((uint8_t)(rgba[4 * (from + i) + 3] - 1) < 254) << i;
            for (; outline; outline &= outline - 1) {
                ptrdiff_t x = from + __builtin_ctz(outline);
                int alpha = rgba[4 * x + 3];
                double factor = (alpha >> 7) * 255.0 / alpha;
                uint16_t *half = (void *)depth;
                float *single = (void *)depth;
                if (sample_bytes == 2) half[x] = scaled_half(half[x], factor);
                if (sample_bytes == 4) single[x] = (float)(single[x] * factor);
            }
        }
    }
}

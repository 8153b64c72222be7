/* Brightness, contrast, saturation and hue, as OpenCV has them. The vector form is this code, compiled for AVX2. */
#include "vector.h"

enum { AT_ONCE = 256 };

typedef struct {
    int32_t r[AT_ONCE], g[AT_ONCE], b[AT_ONCE];
} Block;

/* Adding this before rounding down forgives the error of the floats. */
static const float NUDGE = 1e-4f;

INLINE int grey(int r, int g, int b) { return (9798 * r + 19235 * g + 3735 * b + (1 << 14)) >> 15; }
INLINE int level(float value) { return clamp((int)value, 0, 255); }
INLINE int only_if(bool condition, int value) { return value & -(int)condition; }

INLINE void map(Block *restrict block, int i, float factor, float shift) {
    block->r[i] = level((float)block->r[i] * factor + shift);
    block->g[i] = level((float)block->g[i] * factor + shift);
    block->b[i] = level((float)block->b[i] * factor + shift);
}

INLINE void scale(Block *restrict block, float factor, float shift) {
    for (int i = 0; i < AT_ONCE; i++) map(block, i, factor, shift);
}

INLINE void saturate(Block *restrict block, float factor) {
    for (int i = 0; i < AT_ONCE; i++)
        map(block, i, factor, (float)grey(block->r[i], block->g[i], block->b[i]) * (1 - factor) + NUDGE);
}

/* One channel of a colour whose hue lies `sixths` of a turn past the point where that channel starts to fall. */
INLINE int from_hue(float sixths, float saturation, float value) {
    sixths -= (float)only_if(sixths >= 6, 6);
    float fallen = sixths < 4 - sixths ? sixths : 4 - sixths;
    fallen = fallen < 1 ? fallen : 1;
    fallen = fallen > 0 ? fallen : 0;
    return (int)(value * (1 - saturation * fallen) + 0.5f);
}

/* Goes through OpenCV's 8-bit HSV, whose hue has 256 steps or 180. It adds `steps`, and scales the saturation. */
INLINE void turn(Block *restrict block, int circle, int steps, float factor) {
    for (int i = 0; i < AT_ONCE; i++) {
        int r = block->r[i], g = block->g[i], b = block->b[i], value = max(r, max(g, b)),
            range = value - min(r, min(g, b));
        int not_red = r - g + 4 * range + only_if(value == g, b + g - 2 * r - 2 * range);
        int hue = not_red + only_if(value == r, g - b - not_red);
        hue = ((hue * (int)((float)(circle << 12) / (6 * (float)max(range, 1)) + 0.5f) + (1 << 11)) >> 12) + steps;
        hue += only_if(hue < 0, circle) - only_if(hue >= circle, circle);
        int saturation = (range * (int)((255 << 12) / (float)max(value, 1) + 0.5f) + (1 << 11)) >> 12;
        float sixths = (float)hue * (6.f / (float)min(circle, 255));
        float share = (float)level((float)saturation * factor) * (1.f / 255);
        sixths -= (float)only_if(sixths >= 6, 6);
        block->r[i] = from_hue(sixths + 5, share, (float)value),
        block->g[i] = from_hue(sixths + 3, share, (float)value);
        block->b[i] = from_hue(sixths + 1, share, (float)value);
    }
}

/* Applies the changes from `first` to before `last`, and with `sums` returns the sum of the result's greys. */
INLINE int64_t pass(const Form *form, const uint8_t *in, uint8_t *out, int64_t pixels, const Change *first,
                    const Change *last, float mean, bool sums) {
    uint8_t r[AT_ONCE + LANES] = {0}, g[AT_ONCE + LANES] = {0}, b[AT_ONCE + LANES] = {0};
    int64_t total = 0;
    for (Block block; pixels > 0; pixels -= AT_ONCE, in += 3 * AT_ONCE, out += 3 * AT_ONCE) {
        int count = pixels < AT_ONCE ? (int)pixels : AT_ONCE, sum = 0;
        form->separate(in, 3, -1, count, (uint8_t *const[]){r, g, b});
        for (int i = 0; i < AT_ONCE; i++) block.r[i] = r[i], block.g[i] = g[i], block.b[i] = b[i];
        for (const Change *change = first; change < last; change++) {
            if (change->kind == BRIGHTNESS) scale(&block, change->amount, NUDGE);
            if (change->kind == CONTRAST) scale(&block, change->amount, (1 - change->amount) * mean + NUDGE);
            if (change->kind == SATURATION) saturate(&block, change->amount);
            if (change->kind == HUE) turn(&block, 256, (int)change->amount, 1);
            if (change->kind == ADDITION) scale(&block, 1, change->amount - 255);
            if (change->kind == HSV_SATURATION) turn(&block, 180, 0, change->amount);
            if (change->kind == HSV_HUE) turn(&block, 180, (int)change->amount, 1);
        }
        for (int i = 0; i < (sums ? count : 0); i++) sum += grey(block.r[i], block.g[i], block.b[i]);
        for (int i = 0; i < AT_ONCE; i++)
            r[i] = (uint8_t)block.r[i], g[i] = (uint8_t)block.g[i], b[i] = (uint8_t)block.b[i];
        form->emit((const uint8_t *const[]){r, g, b}, &(Output){.x.count = count, .x_stride = 3, .channel_stride = 1},
                   out);
        total += sum;
    }
    return total;
}

/* Contrast needs the mean of all that came before it, so it starts a new pass. */
INLINE void jitter(const Form *form, const uint8_t *in, uint8_t *out, int64_t pixels, const Change *changes,
                   int count) {
    const Change *first = changes, *last = changes;
    for (int64_t mean = 0;; first = last++, in = out) {
        while (last < changes + count && last->kind != CONTRAST) last++;
        mean =
            (2 * pass(form, in, out, pixels, first, last, (float)mean, last < changes + count) + pixels) / (2 * pixels);
        if (last == changes + count) return;
    }
}

WITH_AVX2 static void vector_jitter(const uint8_t *in, uint8_t *out, int64_t pixels, const Change *changes, int count) {
    jitter(x86_form(false), in, out, pixels, changes, count);
}

void vg_jitter(const uint8_t *in, uint8_t *out, int64_t pixels, const Change *changes, int count, int portable) {
    if (pixels && uses_avx2(portable))
        vector_jitter(in, out, pixels, changes, count);
    else if (pixels)
        jitter(&portable_form, in, out, pixels, changes, count);
}

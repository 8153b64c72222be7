/* Loops that compilers vectorise well enough. Each form includes this file, after defining KERNEL. */
#include <string.h>

#include "form.h"
#include "idct.h"

KERNEL INLINE int32_t descale(uint32_t sum, int shift) { return (int32_t)(sum + (1u << (shift - 1))) >> shift; }
KERNEL INLINE uint8_t sample_of(int32_t level) { return (uint8_t)clamp(level + 128, 0, 255); }

/* libjpeg's reduced transforms. Row i has the weights of output i; output side - 1 - i negates the odd ones. */
static const int16_t TO_FOUR[2][8] = {{16384, 20995, 15137, 7373, 0, -4926, -6270, -4176},
                                      {16384, 8697, -15137, -17799, 0, 11893, 6270, -1730}};
static const int32_t TO_TWO[8] = {32768, 29692, 0, -10426, 0, 6967, 0, -5906};

KERNEL INLINE void reduced_pass(int side, int lanes, int shift, int16_t in[8][16], int16_t out[8][16]) {
    for (int i = 0; i < side / 2; i++) {
        for (int lane = 0; lane < lanes; lane++) {
            uint32_t even = 0, odd = 0;
#pragma GCC unroll 4
            for (int k = 0; k < 8; k += 2) {
                even += (uint32_t)(in[k][lane] * (side == 4 ? TO_FOUR[i][k] : TO_TWO[k]));
                odd += (uint32_t)(in[k + 1][lane] * (side == 4 ? TO_FOUR[i][k + 1] : TO_TWO[k + 1]));
            }
            out[i][lane] = (int16_t)descale(even + odd, shift);
            out[side - 1 - i][lane] = (int16_t)descale(even - odd, shift);
        }
    }
}

KERNEL INLINE void reduce_pair(const int16_t *first, const int16_t *second, const BlockPair *quantisation, int side,
                               uint8_t *out, ptrdiff_t stride) {
    int16_t in[8][16], half[8][16];
    for (int y = 0; y < 8; y++) memcpy(in[y], first + 8 * y, 16), memcpy(in[y] + 8, second + 8 * y, 16);
    for (int y = 0; y < 8; y++)
        for (int x = 0; x < 16; x++) in[y][x] = (int16_t)(in[y][x] * quantisation->rows[y][x]);
    reduced_pass(side, 16, FIRST_SHIFT + 4 / side, in, half);
    for (int y = 0; y < side; y++)
        for (int x = 0; x < 8; x++) in[x][2 * y] = half[y][x], in[x][2 * y + 1] = half[y][8 + x];
    reduced_pass(side, 2 * side, SECOND_SHIFT + 4 / side, in, half);
    for (int y = 0; y < side; y++)
        for (int x = 0; x < 2 * side; x++) out[y * stride + x] = sample_of(half[x % side][2 * y + x / side]);
}

KERNEL static void reduced_idct(Pairs pairs, const BlockPair *quantisation, int side, uint8_t *out, ptrdiff_t stride) {
    for (int i = 0; i < pairs.count; i++, out += 2 * side) {
        const int16_t *first = pairs.first + i * pairs.step, *second = first + pairs.second;
        if (side == 4) reduce_pair(first, second, quantisation, 4, out, stride);
        if (side == 2) reduce_pair(first, second, quantisation, 2, out, stride);
        for (int x = 0; x < 2 && side == 1; x++)
            out[x] = sample_of(descale((uint32_t)(first[x * pairs.second] * quantisation->rows[0][0]), 3));
    }
}

KERNEL INLINE uint8_t over(uint8_t level, uint8_t alpha, uint8_t behind) {
    uint16_t front = (uint16_t)(level * alpha + 127) / 255, back = (uint16_t)(behind * (255 - alpha) + 127) / 255;
    uint16_t sum = (uint16_t)(front + back);
    return (uint8_t)(sum < 255 ? sum : 255);
}

KERNEL INLINE void separate_as(const uint8_t *restrict pixels, int channels, bool composites, int32_t background,
                               int count, uint8_t *restrict red, uint8_t *restrict green, uint8_t *restrict blue) {
    int next = channels > 2;
    for (int x = 0; x < count; x++, pixels += channels) {
        uint8_t alpha = pixels[channels - 1];
        red[x] = composites ? over(pixels[0], alpha, (uint8_t)background) : pixels[0];
        green[x] = composites ? over(pixels[next], alpha, (uint8_t)(background >> 8)) : pixels[next];
        blue[x] = composites ? over(pixels[2 * next], alpha, (uint8_t)(background >> 16)) : pixels[2 * next];
    }
}

KERNEL static void separate(const uint8_t *pixels, int channels, int32_t background, int count,
                            uint8_t *const planes[3]) {
    uint8_t *red = planes[0], *green = planes[1], *blue = planes[2];
    if (channels == 1)
        memcpy(red, pixels, (size_t)count);
    else if (channels == 2 && background < 0)
        for (ptrdiff_t x = 0; x < count; x++) red[x] = pixels[2 * x];
    else if (channels == 2)
        separate_as(pixels, 2, true, background, count, red, green, blue);
    else if (channels == 3)
        separate_as(pixels, 3, false, 0, count, red, green, blue);
    else if (background < 0)
        separate_as(pixels, 4, false, 0, count, red, green, blue);
    else
        separate_as(pixels, 4, true, background, count, red, green, blue);
}

KERNEL INLINE void interleave(const uint8_t *restrict red, const uint8_t *restrict green, const uint8_t *restrict blue,
                              int count, uint8_t *restrict out) {
    for (int x = 0; x < count; x++, out += 3) out[0] = red[x], out[1] = green[x], out[2] = blue[x];
}

/* Levels to contiguous floats. A batch is too large for the cache, so the `next` row is fetched meanwhile. */
KERNEL INLINE void look_up(const uint8_t *restrict in, const float *restrict levels, int count, uint8_t *restrict out,
                           ptrdiff_t next) {
    enum { RUN = 16 };
    for (; count >= RUN; count -= RUN, in += RUN, out += RUN * sizeof(float)) {
        __builtin_prefetch((const void *)((uintptr_t)out + (uintptr_t)next), 1);
        uint64_t words[2], flat = in[0] * 0x0101010101010101u;
        memcpy(words, in, RUN);
        if ((words[0] ^ flat) | (words[1] ^ flat)) {
            UNROLLED for (int x = 0; x < RUN; x++) memcpy(out + 4 * x, &levels[in[x]], sizeof(float));
        } else { /* As in most of a render. */
            UNROLLED for (int x = 0; x < RUN; x++) memcpy(out + 4 * x, &levels[in[0]], sizeof(float));
        }
    }
    for (int x = 0; x < count; x++) memcpy(out + 4 * x, &levels[in[x]], sizeof(float));
}

KERNEL static void emit(const uint8_t *const planes[3], const Output *output, uint8_t *row) {
    int count = output->x.count;
    ptrdiff_t step = output->x_stride;
    if (!output->levels && step == 3 && output->channel_stride == 1) {
        interleave(planes[0], planes[1], planes[2], count, row);
        return;
    }
    for (int c = 0; c < 3; c++) {
        const uint8_t *in = planes[c];
        uint8_t *out = row + c * output->channel_stride;
        if (output->levels && step == sizeof(float)) {
            look_up(in, output->levels + 256 * c, count, out, output->y_stride);
        } else if (output->levels) {
            const float *levels = output->levels + 256 * c;
#pragma GCC unroll 8
            for (int x = 0; x < count; x++) memcpy(out + x * step, &levels[in[x]], sizeof(float));
        } else if (step == 1) {
            memcpy(out, in, (size_t)count);
        } else {
            for (int x = 0; x < count; x++) out[x * step] = in[x];
        }
    }
}

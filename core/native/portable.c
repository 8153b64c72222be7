/* The form for any processor, and the reference for the others.
 *
 * Its loops run over a fixed number of independent lanes, so that compilers turn them into NEON or SSE2.
 */
#define KERNEL

#include "loops.h"
#include "scan.h"

INLINE ptrdiff_t store_tokens(const uint32_t *tokens, const uint32_t *bits, int count, int16_t *out, ptrdiff_t block) {
    /* The arithmetic has a loop of its own, which can be vectorised. Each result is a coefficient above its number. */
    uint32_t firsts[STORED_AT_ONCE], lasts[STORED_AT_ONCE];
    for (int i = 0; i < count; i++) {
        uint32_t token = tokens[i], node = token >> NODE_AT;
        uint32_t first = (uint32_t)((int32_t)(token << (32 - NODE_AT)) >> (32 - NODE_AT + FIRST_AT));
        firsts[i] = first << 16 | (node - (token >> GAP_AT & 15)) % 64;
        lasts[i] = last_of(token, bits[i]) << 16 | node % 64;
    }
    for (int i = 0; i < count; i++) {
        size_t first = ZIGZAG[(uint8_t)firsts[i]], last = ZIGZAG[(uint8_t)lasts[i]];
        int16_t *coefficients = out + (block += last ? 0 : 64);
        coefficients[first] = (int16_t)(firsts[i] >> 16), coefficients[last] = (int16_t)(lasts[i] >> 16);
    }
    return block;
}

/* Each round interleaves the two halves, which rotates the bits of an element's index by one. So n rounds transpose a
 * matrix of 2^n rows. Compilers vectorise an interleaving, but not a plain transposition. */
#define INTERLEAVE_HALVES(in, out, count) \
    for (int i = 0; i < (count) / 2; i++) (out)[2 * i] = (in)[i], (out)[2 * i + 1] = (in)[(count) / 2 + i]

INLINE uint32_t weighted(int16_t a, int16_t weight_a, int16_t b, int16_t weight_b) {
    return (uint32_t)(a * weight_a) + (uint32_t)(b * weight_b);
}

INLINE int16_t narrowed(uint32_t sum, int shift) { return (int16_t)clamp(descale(sum, shift), INT16_MIN, INT16_MAX); }

/* Transforms the columns of a block, and transposes it. */
INLINE void idct_pass(int16_t *restrict block, int shift) {
    int16_t out[64], turned[64];
    for (int x = 0; x < 8; x++) {
        int16_t in0 = block[x], in1 = block[8 + x], in2 = block[16 + x], in3 = block[24 + x];
        int16_t in4 = block[32 + x], in5 = block[40 + x], in6 = block[48 + x], in7 = block[56 + x];
        uint32_t sum = (uint32_t)((int16_t)(in0 + in4) * UNIT), difference = (uint32_t)((int16_t)(in0 - in4) * UNIT);
        uint32_t outer = weighted(in2, OUTER_2, in6, OUTER_6), inner = weighted(in2, INNER_2, in6, INNER_6);
        uint32_t a = weighted((int16_t)(in3 + in7), SHARED_A_37, (int16_t)(in1 + in5), SHARED_A_15);
        uint32_t b = weighted((int16_t)(in3 + in7), SHARED_B_37, (int16_t)(in1 + in5), SHARED_B_15);
        uint32_t even[4] = {sum + outer, difference + inner, difference - inner, sum - outer};
        uint32_t odd[4] = {a + weighted(in1, ODD_0_1, in7, ODD_0_7), b + weighted(in3, ODD_1_3, in5, ODD_1_5),
                           a + weighted(in3, ODD_2_3, in5, ODD_2_5), b + weighted(in1, ODD_3_1, in7, ODD_3_7)};
#pragma GCC unroll 4
        for (int y = 0; y < 4; y++) {
            out[8 * y + x] = narrowed(even[y] + odd[y], shift);
            out[8 * (7 - y) + x] = narrowed(even[y] - odd[y], shift);
        }
    }
    AS_A_LOOP INTERLEAVE_HALVES(out, turned, 64);
    AS_A_LOOP INTERLEAVE_HALVES(turned, out, 64);
    AS_A_LOOP INTERLEAVE_HALVES(out, block, 64);
}

static void idct(Pairs pairs, const BlockPair *quantisation, uint8_t *out, ptrdiff_t stride) {
    for (int number = 0; number < 2 * pairs.count; number++, out += 8) {
        int16_t block[64], below_first_row = 0;
        uint8_t samples[64];
        memcpy(block, pairs.first + number / 2 * pairs.step + number % 2 * pairs.second, sizeof block);
        for (int k = 8; k < 64; k++) below_first_row |= block[k];
        for (int y = 0; y < 8; y++)
            for (int x = 0; x < 8; x++) block[8 * y + x] = (int16_t)(block[8 * y + x] * quantisation->rows[y][x]);
        /* libjpeg-turbo has a short cut for such a block, which wraps where the full pass saturates. */
        if (!below_first_row)
            for (int x = 0; x < 8; x++) block[x] = (int16_t)(block[x] * 4) / 4;
        idct_pass(block, FIRST_SHIFT);
        idct_pass(block, SECOND_SHIFT);
        for (int k = 0; k < 64; k++) samples[k] = sample_of(block[k]);
        for (int y = 0; y < 8; y++) memcpy(out + y * stride, samples + 8 * y, 8);
    }
}

static void upsample(const uint8_t *restrict near, const uint8_t *restrict far, int count, int even_bias, int odd_bias,
                     uint8_t *restrict out) {
    /* A loop for each neighbour. In one loop Clang carries samples from step to step, which it cannot vectorise. */
    for (ptrdiff_t from = 0; from < count; from += 16, near += 16, far += 16, out += 32) {
        uint16_t sums[3][16];
#pragma GCC unroll 3
        for (int i = 0; i < 3; i++) {
            AS_A_LOOP for (int x = 0; x < 16; x++) sums[i][x] = (uint16_t)(3 * near[x + i - 1] + far[x + i - 1]);
        }
        AS_A_LOOP for (int x = 0; x < 16; x++) {
            out[2 * x] = (uint8_t)((uint16_t)(3 * sums[1][x] + sums[0][x] + even_bias) >> 4);
            out[2 * x + 1] = (uint8_t)((uint16_t)(3 * sums[1][x] + sums[2][x] + odd_bias) >> 4);
        }
    }
}

INLINE uint8_t saturated(int16_t level) {
    int16_t positive = level > 0 ? level : 0, bounded = positive < 255 ? positive : 255;
    return (uint8_t)bounded;
}

/* libjpeg's weights have 16 fractional bits. Their whole parts are taken out, so that the rest fits 16 bits. */
INLINE void convert(const uint8_t *y, const uint8_t *cb, const uint8_t *cr, int count, uint8_t *restrict red,
                    uint8_t *restrict green, uint8_t *restrict blue) {
    for (int x = 0; x < round_up(count, 16); x++) {
        int16_t b = (int16_t)(cb[x] - 128), r = (int16_t)(cr[x] - 128);
        red[x] = saturated((int16_t)(y[x] + r + ((26345 * r + 32768) >> 16)));
        green[x] = saturated((int16_t)(y[x] - r + ((-22554 * b + 18734 * r + 32768) >> 16)));
        blue[x] = saturated((int16_t)(y[x] + 2 * b + ((-14942 * b + 32768) >> 16)));
    }
}

static void to_rgb(const uint8_t *y, const uint8_t *cb, const uint8_t *cr, int count, uint8_t *const rgb[3]) {
    convert(y, cb, cr, count, rgb[0], rgb[1], rgb[2]);
}

static void transpose(const uint8_t *in, ptrdiff_t in_stride, uint8_t *out, ptrdiff_t out_stride) {
    uint8_t one[GROUP * GROUP], other[GROUP * GROUP];
    for (int y = 0; y < GROUP; y++) memcpy(one + y * GROUP, in + y * in_stride, GROUP);
    for (int twice = 0; twice < 2; twice++) {
        INTERLEAVE_HALVES(one, other, GROUP * GROUP);
        INTERLEAVE_HALVES(other, one, GROUP * GROUP);
    }
    for (int y = 0; y < GROUP; y++) memcpy(out + y * out_stride, one + y * GROUP, GROUP);
}

static void to_columns(const uint8_t *rows, ptrdiff_t stride, int count, uint8_t *columns) {
    for (ptrdiff_t x = 0; x < count; x += GROUP)
        for (int y = 0; y < LANES; y += GROUP) transpose(rows + y * stride + x, stride, columns + x * LANES + y, LANES);
}

static void to_rows(const uint8_t *columns, int count, uint8_t *rows, ptrdiff_t stride) {
    for (ptrdiff_t x = 0; x < count; x += GROUP)
        for (int y = 0; y < LANES; y += GROUP) transpose(columns + x * LANES + y, LANES, rows + y * stride + x, stride);
}

INLINE void blend(const uint8_t *restrict line, ptrdiff_t stride, const Taps *taps, uint8_t *restrict out) {
    uint32_t sums[LANES] = {0};
    for (int i = 0; i < (taps->count + 1) >> 1; i++, line += 2 * stride) {
        const Weights *pair = &taps->weights[i];
        uint32_t first = (uint32_t)(pair->high[0] * (1 << HALF_BITS) + pair->low[0]);
        uint32_t second = (uint32_t)(pair->high[1] * (1 << HALF_BITS) + pair->low[1]);
        AS_A_LOOP for (int lane = 0; lane < LANES; lane++)
            sums[lane] += line[lane] * first + line[stride + lane] * second;
    }
    AS_A_LOOP for (int lane = 0; lane < LANES; lane++) out[lane] = saturated((int16_t)descale(sums[lane], WEIGHT_BITS));
}

static void blend_columns(const uint8_t *columns, int origin, const Taps *taps, int count, uint8_t *out) {
    for (ptrdiff_t x = 0; x < count; x++)
        blend(columns + (ptrdiff_t)(taps[x].first - origin) * LANES, LANES, &taps[x], out + x * LANES);
}

static void blend_rows(const uint8_t *rows, ptrdiff_t stride, int origin, const Taps *taps, int width, uint8_t *out) {
    for (int x = 0; x < width; x += LANES) blend(rows + (taps->first - origin) * stride + x, stride, taps, out + x);
}

const Form portable_form = {"portable", skim,       decode,  idct,          reduced_idct, upsample, to_rgb,
                            separate,   to_columns, to_rows, blend_columns, blend_rows,   emit};

const Form *form_for(const Job *job) {
    const Form *form = job->portable == 1 ? NULL : x86_form(!job->portable);
    return form ? form : &portable_form;
}

const char *vg_form(void) { return form_for(&(Job){0})->name; }

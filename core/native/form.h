/* The inner loops. A form is one implementation of all of them. All forms give identical results. */
#ifndef VIEWGRAIN_FORM_H
#define VIEWGRAIN_FORM_H

#include <stdbool.h>

#include "kernels.h"

#define INLINE static inline __attribute__((always_inline))
#define NOINLINE static __attribute__((noinline))
#define UNLIKELY(condition) __builtin_expect(!!(condition), 0)

/* Clang unrolls a short loop before it tries to vectorise it, and then leaves it scalar. Given a count, it unrolls
 * before inlining has made the length known, and then keeps arrays of vectors in memory. */
#ifdef __clang__
#define AS_A_LOOP _Pragma("clang loop vectorize_width(16) unroll(disable)")
#define UNROLLED _Pragma("clang loop unroll(full)")
#else
#define AS_A_LOOP _Pragma("GCC unroll 1")
#define UNROLLED _Pragma("GCC unroll 16")
#endif

enum {
    /* Loops work on whole vectors, so they may read and write up to this many bytes past the end of a row. */
    LANES = 32,
    /* Columns are transposed in groups of this many. */
    GROUP = 16,
    /* Pillow's fixed point. Processors multiply 16 bits fastest, so a weight is kept in two halves. */
    WEIGHT_BITS = 22,
    HALF_BITS = 11,
};

INLINE int min(int a, int b) { return a < b ? a : b; }
INLINE int max(int a, int b) { return a > b ? a : b; }
INLINE int clamp(int value, int least, int most) { return min(max(value, least), most); }
INLINE int round_up(int value, int unit) { return (value + unit - 1) / unit * unit; }

/* The weights of two neighbouring lines. Each is (high << HALF_BITS) + low. */
typedef struct {
    int16_t high[2], low[2];
} Weights;

/* An output line is a weighted sum of `count` lines from `first` on. An odd count reads one more, with weight 0. */
typedef struct {
    int32_t first, count;
    const Weights *weights;
} Taps;

/* A row of `count` pairs of JPEG blocks, of 64 coefficients each. Pair i is at first + i * step and `second` later. */
typedef struct {
    const int16_t *first;
    ptrdiff_t second, step;
    int count;
} Pairs;

/* The values of two blocks, side by side. */
typedef struct {
    int16_t rows[8][16];
} BlockPair;

typedef struct Scan Scan;

/* vg_draw_jpeg, which leaves the Huffman tables in `reused` for a file with the same ones. That starts as NULL, and
 * the caller frees it. All the files must stay in memory until then. */
typedef struct Reused Reused;
Status draw_jpeg_with(Reused **reused, const Job *job, const uint8_t *data, size_t size, int factor, int trusted);

typedef struct {
    const char *name;

    /* `skim` skips `count` coded units, and with `adds_dc` keeps the running DC values. `decode` stores their blocks
     * one after another in `out`, which must be zeros. Both return false if the data is irregular. */
    bool (*skim)(Scan *scan, int count, bool adds_dc);
    bool (*decode)(Scan *scan, int count, int16_t *out);
    /* Inverse DCT of the pairs into 8 rows of `out`, or `side` rows for a reduced one. */
    void (*idct)(Pairs pairs, const BlockPair *quantisation, uint8_t *out, ptrdiff_t stride);
    void (*reduced_idct)(Pairs pairs, const BlockPair *quantisation, int side, uint8_t *out, ptrdiff_t stride);
    /* Doubles a chroma row by libjpeg's triangle filter. Reads one sample beyond each end of `near` and `far`. */
    void (*upsample)(const uint8_t *near, const uint8_t *far, int count, int even_bias, int odd_bias, uint8_t *out);
    void (*to_rgb)(const uint8_t *y, const uint8_t *cb, const uint8_t *cr, int count, uint8_t *const rgb[3]);

    /* Interleaved pixels to planes, over `background` as in Patch. It touches nothing past `count` pixels. */
    void (*separate)(const uint8_t *pixels, int channels, int32_t background, int count, uint8_t *const planes[3]);
    /* Transpose LANES rows into `count` columns of LANES bytes each, and back. */
    void (*to_columns)(const uint8_t *rows, ptrdiff_t stride, int count, uint8_t *columns);
    void (*to_rows)(const uint8_t *columns, int count, uint8_t *rows, ptrdiff_t stride);
    /* Weighted sums of columns or rows. In both, the input starts with line `origin`. */
    void (*blend_columns)(const uint8_t *columns, int origin, const Taps *taps, int count, uint8_t *out);
    void (*blend_rows)(const uint8_t *rows, ptrdiff_t stride, int origin, const Taps *taps, int width, uint8_t *out);
    /* Planes to one row of an output. It touches nothing past that row. */
    void (*emit)(const uint8_t *const planes[3], const Output *output, uint8_t *row);
} Form;

extern const Form portable_form;

/* Returns NULL if the processor lacks AVX2 or BMI2. */
const Form *x86_form(bool may_widen);

/* Turns the AVX2 form into the AVX-512 one, if the processor has that too. */
void widen(Form *form);

const Form *form_for(const Job *job);

#endif

/* PNG's filters. Each predicts a byte from those of the pixels to its left (a), above (b) and above left (c).
 *
 * All predict 0 from zeros, so the empty margins of a render or a mask are skipped.
 */
#include <stdlib.h>

#include "vector.h"

enum { NONE, SUB, UP, AVERAGE, PAETH };

INLINE int predict(int filter, int a, int b, int c) {
    if (filter != PAETH) return filter == SUB ? a : filter == UP ? b : (a + b) / 2;
    int from_a = abs(b - c), from_b = abs(a - c), from_c = abs(a + b - 2 * c);
    int nearer = from_b <= from_c ? b : c;
    return from_a <= min(from_b, from_c) ? a : nearer;
}

INLINE void portable_as(int filter, uint8_t *restrict line, const uint8_t *restrict above, Span span, int step) {
    int x = span.from;
    for (; x < min(step, span.to); x++) line[x] = (uint8_t)(line[x] + predict(filter, 0, above[x], 0));
    for (; x < span.to; x++) line[x] = (uint8_t)(line[x] + predict(filter, line[x - step], above[x], above[x - step]));
}

static void portable_line(int filter, uint8_t *line, const uint8_t *above, Span span, int step) {
    if (filter == SUB) portable_as(SUB, line, above, span, step);
    if (filter == UP) portable_as(UP, line, above, span, step);
    if (filter == AVERAGE) portable_as(AVERAGE, line, above, span, step);
    if (filter == PAETH) portable_as(PAETH, line, above, span, step);
}

#ifdef __x86_64__

/* A pixel's bytes, each in a lane of 16 bits. The lanes beyond them hold anything. */
WITH_AVX2 INLINE __m128i pixel_at(const uint8_t *at) { return _mm_cvtepu8_epi16(_mm_loadl_epi64((const void *)at)); }

/* Paeth's choice, in few steps after `a`: where 3c - a - b lies relative to a and b decides it. */
WITH_AVX2 INLINE __m128i paeth(__m128i a, __m128i b, __m128i c) {
    __m128i level = _mm_sub_epi16(_mm_sub_epi16(_mm_add_epi16(c, _mm_add_epi16(c, c)), b), a);
    __m128i low = _mm_min_epi16(a, b), high = _mm_max_epi16(a, b);
    return _mm_blendv_epi8(high, _mm_blendv_epi8(low, c, _mm_cmpgt_epi16(high, level)), _mm_cmpgt_epi16(level, low));
}

WITH_AVX2 INLINE void vector_as(int filter, uint8_t *line, const uint8_t *above, Span span, int step) {
    __m128i a = _mm_setzero_si128(), c = a;
    if (span.from) a = pixel_at(line + span.from - step), c = pixel_at(above + span.from - step);
    for (ptrdiff_t x = span.from; x < span.to; x += step) {
        __m128i b = pixel_at(above + x);
        __m128i predicted = filter == SUB ? a : filter == PAETH ? paeth(a, b, c) : _mm_srli_epi16(_mm_add_epi16(a, b), 1);
        a = _mm_add_epi8(predicted, pixel_at(line + x)), c = b;
        int64_t bytes = _mm_cvtsi128_si64(_mm_packus_epi16(a, a));
        memcpy(line + x, &bytes, (size_t)step);
    }
}

WITH_AVX2 INLINE void vector_step(int filter, uint8_t *line, const uint8_t *above, Span span, int step) {
    if (filter == SUB) vector_as(SUB, line, above, span, step);
    if (filter == AVERAGE) vector_as(AVERAGE, line, above, span, step);
    if (filter == PAETH) vector_as(PAETH, line, above, span, step);
}

WITH_AVX2 static void vector_line(int filter, uint8_t *line, const uint8_t *above, Span span, int step) {
    if (filter == UP) portable_as(UP, line, above, span, step);
    if (step == 1) vector_step(filter, line, above, span, 1);
    if (step == 2) vector_step(filter, line, above, span, 2);
    if (step == 3) vector_step(filter, line, above, span, 3);
    if (step == 4) vector_step(filter, line, above, span, 4);
    if (step > 4) vector_step(filter, line, above, span, step);
}

#else
#define vector_line portable_line
#endif

static void to_native_order(uint8_t *line, Span span) {
    for (ptrdiff_t x = span.from; x < span.to; x += 2) {
        uint16_t sample;
        memcpy(&sample, line + x, 2);
        if (__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__) sample = (uint16_t)(sample << 8 | sample >> 8);
        memcpy(line + x, &sample, 2);
    }
}

Status vg_unfilter(uint8_t *lines, int32_t height, int32_t width, int32_t pixel_bytes, int32_t sample_bytes,
                   Region *region, int portable) {
    ptrdiff_t stride = 1 + (ptrdiff_t)width * pixel_bytes;
    int first = 0, end = region->right * pixel_bytes;
    for (int y = 0; y < height; y++) {
        if (lines[y * stride] > PAETH) return IRREGULAR;
        if (y <= region->top && lines[y * stride] <= SUB) first = y; /* It does not need the line above. */
    }
    uint8_t *zeros = calloc((size_t)end + SPARE_BYTES, 1);
    if (!zeros) return NO_MEMORY;
    void (*unfilter)(int, uint8_t *, const uint8_t *, Span, int) = uses_avx2(portable) ? vector_line : portable_line;

    Region content = NOTHING;
    Span shown = {INT32_MAX, 0};
    for (int y = first; y < region->bottom; y++) {
        uint8_t *line = lines + y * stride + 1;
        const uint8_t *above = y > first ? line - stride : zeros;
        Span span = nonzero(line, (Span){0, end}, pixel_bytes);
        span = (Span){min(span.from, shown.from), max(span.to, shown.to)};
        if (span.from >= span.to) continue;
        unfilter(line[-1], line, above, span, pixel_bytes);
        if (span.to < end && memcmp(line + span.to - pixel_bytes, zeros, (size_t)pixel_bytes)) {
            unfilter(line[-1], line, above, (Span){span.to, end}, pixel_bytes);
            span.to = end;
        }
        shown = nonzero(line, span, pixel_bytes);
        if (y >= region->top)
            include(&content, y, (Span){max(shown.from, region->left * pixel_bytes), shown.to}, pixel_bytes);
    }
    free(zeros);
    *region = content.right ? content : (Region){0};
    for (int y = region->top; y < region->bottom && sample_bytes == 2; y++)
        to_native_order(lines + y * stride + 1, (Span){region->left * pixel_bytes, region->right * pixel_bytes});
    return DONE;
}

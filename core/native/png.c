/* PNG's chunks and filters. A filter predicts a byte from the pixels to its left (a), above (b) and above left (c).
 *
 * All predict 0 from zeros, so the empty margins of a render or a mask are skipped.
 */
#include <stdlib.h>

#include "vector.h"

enum { NONE, SUB, UP, AVERAGE, PAETH };
enum { SIGNATURE_BYTES = 8, CHUNK_FRAME = 12, HEADER_BYTES = 13, LOWER_CASE = 32 };
/* Inflating stops below the region if that skips about this many of the file's bytes. */
enum { LEAST_SKIPPED = 1 << 15 };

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
        __m128i predicted = filter == SUB     ? a
                            : filter == PAETH ? paeth(a, b, c)
                                              : _mm_srli_epi16(_mm_add_epi16(a, b), 1);
        a = _mm_add_epi8(predicted, pixel_at(line + x)), c = b;
        int64_t bytes = _mm_cvtsi128_si64(_mm_packus_epi16(a, a));
        memcpy(line + x, &bytes, (size_t)step);
    }
}

/* SUB is a running sum, which takes four shifts for 16 bytes if the pixels divide them. Returns where it stopped. */
WITH_AVX2 INLINE int sum_along(uint8_t *line, Span span, int step) {
    __m128i places = _mm_setr_epi8(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
    __m128i first = _mm_and_si128(places, _mm_set1_epi8((char)(step - 1)));
    __m128i last = _mm_or_si128(first, _mm_set1_epi8((char)(16 - step))), before = _mm_setzero_si128();
    if (span.from) before = _mm_shuffle_epi8(_mm_loadu_si128((const void *)(line + span.from - step)), first);
    for (; span.from + 16 <= span.to; span.from += 16) {
        __m128i sums = _mm_loadu_si128((const void *)(line + span.from));
        if (step < 2) sums = _mm_add_epi8(sums, _mm_slli_si128(sums, 1));
        if (step < 4) sums = _mm_add_epi8(sums, _mm_slli_si128(sums, 2));
        sums = _mm_add_epi8(sums, _mm_slli_si128(sums, 4));
        sums = _mm_add_epi8(sums, _mm_slli_si128(sums, 8));
        _mm_storeu_si128((void *)(line + span.from), _mm_add_epi8(sums, before));
        before = _mm_add_epi8(before, _mm_shuffle_epi8(sums, last));
    }
    return span.from;
}

WITH_AVX2 INLINE void vector_step(int filter, uint8_t *line, const uint8_t *above, Span span, int step) {
    if (filter == SUB && 4 % step == 0) span.from = sum_along(line, span, step);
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

/* Two lines at once, since each is one long chain. The lower one is two pixels behind, in the high lanes. */
WITH_AVX2 INLINE void paeth_pair(uint8_t *line, const uint8_t *above, ptrdiff_t stride, int end, int step) {
    vector_as(PAETH, line, above, (Span){0, 2 * step}, step);
    __m128i left = pixel_at(line + step), b_below = pixel_at(line), zero = _mm_setzero_si128();
    __m128i a = _mm_unpacklo_epi64(left, zero), c = _mm_unpacklo_epi64(pixel_at(above + step), zero);
    uint8_t *below = line + stride - 2 * step;
    for (ptrdiff_t x = 2 * step; x < end; x += step) {
        __m128i b = _mm_unpacklo_epi64(pixel_at(above + x), b_below);
        __m128i residuals = _mm_unpacklo_epi64(pixel_at(line + x), pixel_at(below + x));
        b_below = a, a = _mm_add_epi8(paeth(a, b, c), residuals), c = b;
        int64_t bytes = _mm_cvtsi128_si64(_mm_packus_epi16(a, a)), high = bytes >> 32;
        memcpy(line + x, &bytes, (size_t)step), memcpy(below + x, &high, (size_t)step);
    }
    vector_as(PAETH, line + stride, line, (Span){end - 2 * step, end}, step);
}

WITH_AVX2 static void vector_pair(uint8_t *line, const uint8_t *above, ptrdiff_t stride, int end, int step) {
    if (step == 1) paeth_pair(line, above, stride, end, 1);
    if (step == 2) paeth_pair(line, above, stride, end, 2);
    if (step == 3) paeth_pair(line, above, stride, end, 3);
    if (step == 4) paeth_pair(line, above, stride, end, 4);
}

#else
#define vector_line portable_line
#define vector_pair(...) abort()
#endif

INLINE void to_native_order(uint8_t *line, Span span) {
    for (ptrdiff_t x = span.from; x < span.to; x += 2) {
        uint16_t sample;
        memcpy(&sample, line + x, 2);
        if (__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__) sample = (uint16_t)(sample << 8 | sample >> 8);
        memcpy(line + x, &sample, 2);
    }
}

/* Undoes the filters in place as far as `region` needs, which becomes the box around its pixels that are not zero.
 * Each of the `height` lines is its filter's number and then its pixels. */
INLINE Status unfilter_lines(const Source *source, uint8_t *lines, int height, Region *region, bool is_fast) {
    int pixel_bytes = source->channels * source->sample_bytes;
    ptrdiff_t stride = 1 + (ptrdiff_t)source->width * pixel_bytes;
    int first = 0, end = region->right * pixel_bytes;
    for (int y = 0; y < height; y++) {
        if (lines[y * stride] > PAETH) return IRREGULAR;
        if (y <= region->top && lines[y * stride] <= SUB) first = y; /* It does not need the line above. */
    }
    uint8_t *zeros = calloc((size_t)end + SPARE_BYTES, 1);
    if (!zeros) return NO_MEMORY;
    void (*unfilter)(int, uint8_t *, const uint8_t *, Span, int) = is_fast ? vector_line : portable_line;
    bool may_pair = is_fast && pixel_bytes <= 4 && region->right >= 2, is_done = false;

    Region content = NOTHING;
    Span shown = {INT32_MAX, 0};
    for (int y = first; y < region->bottom; y++) {
        uint8_t *line = lines + y * stride + 1;
        const uint8_t *above = y > first ? line - stride : zeros;
        Span span = is_done ? (Span){0, end} : nonzero(line, (Span){0, end}, pixel_bytes);
        span = (Span){min(span.from, shown.from), max(span.to, shown.to)};
        if (is_done) {
            is_done = false;
        } else if (span.from >= span.to) {
            continue;
        } else if (may_pair && y + 1 < region->bottom && line[-1] == PAETH && line[stride - 1] == PAETH &&
                   span.to - span.from > end / 2) {
            vector_pair(line, above, stride, end, pixel_bytes);
            span = (Span){0, end}, is_done = true;
        } else {
            unfilter(line[-1], line, above, span, pixel_bytes);
        }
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
    for (int y = region->top; y < region->bottom && source->sample_bytes == 2; y++)
        to_native_order(lines + y * stride + 1, (Span){region->left * pixel_bytes, region->right * pixel_bytes});
    return DONE;
}

WITH_AVX2 static Status vector_lines(const Source *source, uint8_t *lines, int height, Region *region) {
    return unfilter_lines(source, lines, height, region, true);
}

/* Joins the pixel data, and returns its size: 0 if the file is cut short, or has a colour key or an unknown critical
 * chunk. If `is_intact` is set, it is cleared unless that data fits its chunks' checksums. */
static size_t join_chunks(const Source *source, const uint8_t *file, uint8_t *packed, bool *is_intact) {
    size_t size = (size_t)source->size, joined = 0;
    for (size_t at = SIGNATURE_BYTES, length; at + 8 <= size; at += CHUNK_FRAME + length) {
        const uint8_t *name = file + at + 4;
        if (!memcmp(name, "IEND", 4)) return joined;
        if ((length = big_endian(file + at)) + CHUNK_FRAME > size - at) return 0;
        bool is_data = !memcmp(name, "IDAT", 4), is_header = at == SIGNATURE_BYTES;
        bool fits = (is_header || (is_data && *is_intact)) &&
                    crc_32(name, 4 + length, source->portable) == big_endian(name + 4 + length);
        if (is_data)
            memcpy(packed + joined, name + 4, length), joined += length, *is_intact = fits;
        else if (is_header ? length != HEADER_BYTES || !fits : !(name[0] & LOWER_CASE) || !memcmp(name, "tRNS", 4))
            return 0;
    }
    return 0;
}

/* One of the two checksums always covers all the pixel data, so damage is found whatever the region. */
Status decode_png(const Source *source, const uint8_t *file, uint8_t *lines, Samples *samples) {
    Region box = source->region;
    size_t step = (size_t)(source->channels * source->sample_bytes), stride = 1 + (size_t)source->width * step;
    uint8_t *packed = malloc((size_t)source->size + SPARE_BYTES);
    if (!packed) return NO_MEMORY;
    bool stops = source->size / source->height * (source->height - box.bottom) >= LEAST_SKIPPED;
    size_t size = join_chunks(source, file, packed, &stops), length = (size_t)source->height * stride;
    memset(packed + size, 0, SPARE_BYTES);
    int height = stops ? box.bottom : source->height;
    Status status = inflate_zlib(packed, size, lines, length, (size_t)height * stride, source->portable);
    free(packed);
    if (status == DONE)
        status = uses_avx2(source->portable) ? vector_lines(source, lines, height, &box)
                                             : unfilter_lines(source, lines, height, &box, false);
    *samples =
        (Samples){lines + (size_t)box.top * stride + 1 + (size_t)box.left * step, (int64_t)stride, (int64_t)step, box};
    return status;
}

/* What the kernels of rasters.h share. */
#ifndef VIEWGRAIN_VECTOR_H
#define VIEWGRAIN_VECTOR_H

#include <string.h>

#include "form.h"
#include "rasters.h"

#ifdef __x86_64__
#include <immintrin.h>
#define WITH_AVX2 __attribute__((target("avx2,bmi,bmi2")))
#else
#define WITH_AVX2
#endif

INLINE bool uses_avx2(int portable) { return portable != 1 && x86_form(false); }

INLINE uint32_t big_endian(const uint8_t *at) {
    return (uint32_t)at[0] << 24 | (uint32_t)at[1] << 16 | (uint32_t)at[2] << 8 | at[3];
}

INLINE uint64_t little_endian(const uint8_t *at) {
    uint64_t word;
    memcpy(&word, at, sizeof word);
    return __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__ ? __builtin_bswap64(word) : word;
}

uint32_t adler_32(uint32_t before, const uint8_t *bytes, size_t count, int portable);
uint32_t crc_32(const uint8_t *bytes, size_t count, int portable);

/* The status is IRREGULAR unless `packed` starts with a zlib stream of `length` bytes that fit its checksum. If fewer
 * are `wanted`, the rest of the stream is not looked at. */
Status inflate_zlib(const uint8_t *packed, size_t size, uint8_t *out, size_t length, size_t wanted, int portable);

Status decode_png(const Source *source, const uint8_t *file, uint8_t *lines, Samples *samples);
Status decode_exr(const Source *source, const uint8_t *file, uint8_t *plane, Samples *samples);
Status sample(const Source *source, const Samples *samples, const Sampling *output);

INLINE const uint8_t *sample_at(const Samples *samples, int x, int y) {
    return samples->memory + (y - samples->box.top) * samples->y_stride + (x - samples->box.left) * samples->x_stride;
}

/* Bytes `from` to `to` of a line. */
typedef struct {
    int from, to;
} Span;

INLINE bool is_blank(const uint8_t *bytes, int count) {
    uint64_t any = 0;
    for (int i = 0; i < count; i += 8) any |= little_endian(bytes + i);
    return !any;
}

/* Narrows `span` to the pixels between its first and last nonzero bytes. An empty result has to <= from. */
INLINE Span nonzero(const uint8_t *line, Span span, int pixel_bytes) {
    while (span.to - span.from >= 128 && is_blank(line + span.from, 128)) span.from += 128;
    while (span.to - span.from >= 8 && is_blank(line + span.from, 8)) span.from += 8;
    while (span.from < span.to && !line[span.from]) span.from++;
    if (span.from >= span.to) return (Span){INT32_MAX, 0};
    while (span.to - span.from >= 128 && is_blank(line + span.to - 128, 128)) span.to -= 128;
    while (span.to - span.from >= 8 && is_blank(line + span.to - 8, 8)) span.to -= 8;
    while (!line[span.to - 1]) span.to--;
    return (Span){span.from - span.from % pixel_bytes, round_up(span.to, pixel_bytes)};
}

static const Region NOTHING = {INT32_MAX, INT32_MAX, 0, 0};

INLINE void include(Region *box, int y, Span span, int pixel_bytes) {
    if (span.from < span.to)
        *box = (Region){min(box->left, span.from / pixel_bytes), min(box->top, y),
                        max(box->right, span.to / pixel_bytes), y + 1};
}

#endif

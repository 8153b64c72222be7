/* What the kernels of rasters.h need for their two forms. */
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

/* Bytes `from` to `to` of a line. */
typedef struct {
    int from, to;
} Span;

INLINE bool is_blank(const uint8_t *bytes) {
    uint64_t words[4];
    memcpy(words, bytes, sizeof words);
    return !(words[0] | words[1] | words[2] | words[3]);
}

/* Narrows `span` to the pixels between its first and last nonzero bytes. An empty result has to <= from. */
INLINE Span nonzero(const uint8_t *line, Span span, int pixel_bytes) {
    while (span.to - span.from >= 32 && is_blank(line + span.from)) span.from += 32;
    while (span.from < span.to && !line[span.from]) span.from++;
    if (span.from >= span.to) return (Span){INT32_MAX, 0};
    while (span.to - span.from >= 32 && is_blank(line + span.to - 32)) span.to -= 32;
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

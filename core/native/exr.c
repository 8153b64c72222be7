/* One channel of a ZIP EXR. A chunk holds its lines' even bytes and then their odd ones, each as the difference from
 * the byte before it, plus 128. The other channels' differences need only be summed. All sums are modulo 256.
 */
#include <stdlib.h>

#include "vector.h"

enum { LINES = 16 };

/* Both return the value of the last of `count` bytes, given that of the byte before them. */
static uint8_t portable_skip(const uint8_t *differences, int count, uint8_t value) {
    for (int i = 0; i < count; i++) value = (uint8_t)(value + (differences[i] ^ 128));
    return value;
}

static uint8_t portable_restore(const uint8_t *differences, int count, uint8_t value, uint8_t *out) {
    for (int i = 0; i < count; i++) out[i] = value = (uint8_t)(value + (differences[i] ^ 128));
    return value;
}

#ifdef __x86_64__

WITH_AVX2 static uint8_t vector_skip(const uint8_t *differences, int count, uint8_t value) {
    __m256i sums = _mm256_setzero_si256();
    int i = 0;
    /* An even number of 128s adds up to 0. */
    for (; i + 32 <= count; i += 32) sums = _mm256_add_epi8(sums, _mm256_loadu_si256((const void *)(differences + i)));
    uint64_t parts[4];
    _mm256_storeu_si256((void *)parts, _mm256_sad_epu8(sums, _mm256_setzero_si256()));
    return portable_skip(differences + i, count - i, (uint8_t)(value + parts[0] + parts[1] + parts[2] + parts[3]));
}

WITH_AVX2 static uint8_t vector_restore(const uint8_t *differences, int count, uint8_t value, uint8_t *out) {
    __m128i before = _mm_set1_epi8((char)value);
    int i = 0;
    for (; i + 16 <= count; i += 16) {
        __m128i sums = _mm_xor_si128(_mm_loadu_si128((const void *)(differences + i)), _mm_set1_epi8(-128));
        sums = _mm_add_epi8(sums, _mm_slli_si128(sums, 1));
        sums = _mm_add_epi8(sums, _mm_slli_si128(sums, 2));
        sums = _mm_add_epi8(sums, _mm_slli_si128(sums, 4));
        sums = _mm_add_epi8(sums, _mm_slli_si128(sums, 8));
        _mm_storeu_si128((void *)(out + i), _mm_add_epi8(sums, before));
        before = _mm_add_epi8(before, _mm_shuffle_epi8(sums, _mm_set1_epi8(15)));
    }
    return portable_restore(differences + i, count - i, (uint8_t)_mm_cvtsi128_si32(before), out + i);
}

#else
#define vector_skip portable_skip
#define vector_restore portable_restore
#endif

static void interleave(const uint8_t *restrict even, const uint8_t *restrict odd, int count, uint8_t *restrict out) {
    for (ptrdiff_t i = 0; i < count; i++) out[2 * i] = even[i], out[2 * i + 1] = odd[i];
}

Status vg_exr_channel(const ExrChannel *channel, Region *content) {
    bool is_fast = uses_avx2(channel->portable);
    int half_line = channel->line_bytes / 2, start = channel->start / 2, half = channel->length / 2;
    uint8_t *halves = malloc(LINES * (size_t)channel->length);
    if (!halves) return NO_MEMORY;
    *content = NOTHING;
    for (int top = 0; top < channel->height; top += LINES) {
        const uint8_t *next = channel->inflated + channel->offsets[top / LINES];
        int lines = min(LINES, channel->height - top);
        uint8_t value = 128; /* A chunk's first byte is stored as it is. */
        for (ptrdiff_t i = 0; i < 2 * lines; i++, next += half) {
            int others = i ? half_line - half : start;
            value = (is_fast ? vector_skip : portable_skip)(next, others, value);
            next += others;
            value = (is_fast ? vector_restore : portable_restore)(next, half, value, halves + i * half);
        }
        for (ptrdiff_t y = 0; y < lines; y++) {
            uint8_t *line = channel->plane + (top + y) * channel->length;
            interleave(halves + y * half, halves + (lines + y) * half, half, line);
            Span shown = nonzero(line, (Span){0, channel->length}, channel->sample_bytes);
            include(content, top + (int)y, shown, channel->sample_bytes);
        }
    }
    if (!content->right) *content = (Region){0};
    free(halves);
    return DONE;
}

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

/* Writes the channel's part of a chunk's `lines` lines. `halves` has room for as much. */
static void restore_chunk(const Source *source, const uint8_t *next, int lines, uint8_t *halves, uint8_t *out) {
    bool is_fast = uses_avx2(source->portable);
    int half_line = (int)source->details.exr.pixel_bytes / 2 * source->width;
    int start = (int)source->details.exr.start / 2 * source->width, half = source->sample_bytes / 2 * source->width;
    uint8_t value = 128; /* A chunk's first byte is stored as it is. */
    for (ptrdiff_t i = 0; i < 2 * lines; i++, next += half) {
        int others = i ? half_line - half : start;
        value = (is_fast ? vector_skip : portable_skip)(next, others, value);
        next += others;
        value = (is_fast ? vector_restore : portable_restore)(next, half, value, halves + i * half);
    }
    for (ptrdiff_t y = 0; y < lines; y++)
        interleave(halves + y * half, halves + (lines + y) * half, half, out + 2 * y * half);
}

/* Returns a chunk's deflated bytes, or NULL. One that is not below `length` is stored raw, which is left to OpenEXR. */
static const uint8_t *find_chunk(const Source *source, const uint8_t *file, int top, size_t length, size_t *size) {
    uint64_t end = (uint64_t)source->size, entry = (uint64_t)(source->details.exr.table + top / LINES * 8);
    if (entry + 8 > end || little_endian(file + entry) > end - 8) return NULL;
    uint64_t at = little_endian(file + entry) + 8, frame = little_endian(file + at - 8);
    *size = frame >> 32;
    return (int32_t)frame == source->details.exr.first_line + top && *size < length && *size <= end - at ? file + at
                                                                                                         : NULL;
}

Status decode_exr(const Source *source, const uint8_t *file, uint8_t *plane, Samples *samples) {
    size_t line = (size_t)(source->details.exr.pixel_bytes * source->width), blank_size = 0;
    size_t room = (size_t)min(LINES, source->height) * line + SPARE_BYTES;
    ptrdiff_t stride = (ptrdiff_t)source->width * source->sample_bytes;
    uint8_t *inflated = malloc(2 * room), *spare = inflated + room;
    if (!inflated) return NO_MEMORY;
    const uint8_t *blank = file; /* A render's empty chunks are all the same. */
    Region box = NOTHING;
    Status status = DONE;
    for (int top = 0; top < source->height && status == DONE; top += LINES) {
        int lines = min(LINES, source->height - top);
        size_t size, length = (size_t)lines * line;
        const uint8_t *packed = find_chunk(source, file, top, length, &size);
        if (!packed || !size) {
            status = IRREGULAR;
        } else if (size == blank_size && lines == LINES && !memcmp(packed, blank, size)) {
            memset(plane + top * stride, 0, (size_t)(lines * stride));
        } else {
            memcpy(spare, packed, size), memset(spare + size, 0, SPARE_BYTES);
            if ((status = inflate_zlib(spare, size, inflated, length, length, source->portable)) != DONE) break;
            restore_chunk(source, inflated, lines, spare, plane + top * stride);
            for (int y = top; y < top + lines; y++)
                include(&box, y, nonzero(plane + y * stride, (Span){0, (int)stride}, source->sample_bytes),
                        source->sample_bytes);
            if (box.bottom <= top) blank = packed, blank_size = size;
        }
    }
    free(inflated);
    if (!box.right) box = (Region){0};
    *samples = (Samples){plane + box.top * stride + (ptrdiff_t)box.left * source->sample_bytes, stride,
                         source->sample_bytes, box};
    return status;
}

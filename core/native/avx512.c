/* The form for x86-64 processors with AVX-512: the one in avx2.c, with other loops for the resampler's sums.
 *
 * One permutation zips and widens two lines, and one instruction multiplies and adds, so a pair of lines takes 6
 * instructions in place of 22. The tests include this file with SIMDe in place of the processor, and define KERNEL.
 */
#include "form.h"

#ifdef __x86_64__

#include <string.h>

#ifndef KERNEL
#include <cpuid.h>
#include <immintrin.h>

/* In some versions of Clang the width is a feature of its own, which Zig turns off. */
#if defined(__clang__) && !defined(__apple_build_version__) && 18 <= __clang_major__ && __clang_major__ <= 21
#define KERNEL __attribute__((target("avx512bw,avx512vbmi,avx512vnni,evex512")))
#else
#define KERNEL __attribute__((target("avx512bw,avx512vbmi,avx512vnni")))
#endif

/* VBMI2 is not used. It marks the processors, from Ice Lake and Zen 4 on, that keep their clock rate at this width. */
static bool is_supported(void) {
    const unsigned saves_vectors = 0xE6, in_b = bit_AVX512F | bit_AVX512BW;
    const unsigned in_c = bit_AVX512VBMI | bit_AVX512VBMI2 | bit_AVX512VNNI;
    unsigned a, b, c, d;
    __asm__ volatile("xgetbv" : "=a"(a), "=d"(d) : "c"(0));
    if ((a & saves_vectors) != saves_vectors) return false;
    return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (b & in_b) == in_b && (c & in_c) == in_c;
}
#endif

typedef __m512i Vector;

KERNEL INLINE Vector broadcast(const int16_t pair[2]) {
    int32_t both;
    memcpy(&both, pair, sizeof both);
    return _mm512_set1_epi32(both);
}

KERNEL INLINE Vector load_two(const uint8_t *line, ptrdiff_t stride) {
    if (__builtin_constant_p(stride) && stride == LANES) return _mm512_loadu_si512(line);
    Vector first = _mm512_castsi256_si512(_mm256_loadu_si256((const void *)line));
    return _mm512_inserti64x4(first, _mm256_loadu_si256((const void *)(line + stride)), 1);
}

/* Lanes `odd`, 2 + `odd` and so on of two lines, as pairs of 16 bits. */
KERNEL INLINE Vector zipped(Vector lines, int odd) {
    Vector lanes = _mm512_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30);
    Vector both = _mm512_add_epi32(lanes, _mm512_slli_epi32(lanes, 16));
    Vector order = _mm512_add_epi32(both, _mm512_set1_epi32((LANES + odd) << 16 | odd));
    return _mm512_maskz_permutexvar_epi8(0x5555555555555555, order, lines);
}

KERNEL INLINE void blend(const uint8_t *line, ptrdiff_t stride, Taps taps, uint8_t *out) {
    Vector zero = _mm512_setzero_si512(), half = _mm512_set1_epi32(1 << (WEIGHT_BITS - 1));
    Vector high[2] = {zero, zero}, low[2] = {half, half}, sums[2];
    for (int i = 0; i < (taps.count + 1) >> 1; i++, line += 2 * stride) {
        Vector lines = load_two(line, stride);
        UNROLLED for (int odd = 0; odd < 2; odd++) {
            high[odd] = _mm512_dpwssd_epi32(high[odd], zipped(lines, odd), broadcast(taps.weights[i].high));
            low[odd] = _mm512_dpwssd_epi32(low[odd], zipped(lines, odd), broadcast(taps.weights[i].low));
        }
    }
    UNROLLED for (int odd = 0; odd < 2; odd++)
        sums[odd] = _mm512_add_epi32(_mm512_slli_epi32(high[odd], HALF_BITS), low[odd]);
    Vector upper = _mm512_mask_blend_epi16(0xAAAAAAAA, _mm512_srli_epi32(sums[0], 16), sums[1]);
    Vector levels = _mm512_max_epi16(_mm512_srai_epi16(upper, WEIGHT_BITS - 16), zero);
    _mm256_storeu_si256((void *)out, _mm512_cvtepi16_epi8(_mm512_min_epi16(levels, _mm512_set1_epi16(255))));
}

KERNEL static void blend_columns(const uint8_t *columns, int origin, const Taps *taps, int count, uint8_t *out) {
    for (const Taps *last = taps + count; taps < last; taps++, out += LANES)
        blend(columns + (ptrdiff_t)(taps->first - origin) * LANES, LANES, *taps, out);
}

KERNEL static void blend_rows(const uint8_t *rows, ptrdiff_t stride, int origin, const Taps *taps, int width,
                              uint8_t *out) {
    Taps own = *taps;
    for (int x = 0; x < width; x += LANES) blend(rows + (own.first - origin) * stride + x, stride, own, out + x);
}

void widen(Form *form) {
    if (is_supported()) form->name = "avx512", form->blend_columns = blend_columns, form->blend_rows = blend_rows;
}

#endif

/* Interleaves planes of floats, such as a latent's. OpenCV is as fast for up to four, and slow for more. */
#include "vector.h"

enum { SIDE = 8 };

static void portable_tile(const float *restrict planes, ptrdiff_t pixels, float *restrict out, ptrdiff_t channels) {
    for (int pixel = 0; pixel < SIDE; pixel++)
        for (int c = 0; c < SIDE; c++) memcpy(out + pixel * channels + c, planes + c * pixels + pixel, sizeof(float));
}

#ifdef __x86_64__

WITH_AVX2 INLINE void vector_tile(const float *planes, ptrdiff_t pixels, float *out, ptrdiff_t channels) {
    UNROLLED for (int half = 0; half < SIDE; half += 4, planes += 4, out += 4 * channels) {
        __m256 in[4];
        UNROLLED for (int c = 0; c < 4; c++) in[c] = _mm256_loadu2_m128(planes + (c + 4) * pixels, planes + c * pixels);
        __m256 a = _mm256_unpacklo_ps(in[0], in[1]), b = _mm256_unpacklo_ps(in[2], in[3]);
        __m256 c = _mm256_unpackhi_ps(in[0], in[1]), d = _mm256_unpackhi_ps(in[2], in[3]);
        _mm256_storeu_ps(out, _mm256_shuffle_ps(a, b, 0x44));
        _mm256_storeu_ps(out + channels, _mm256_shuffle_ps(a, b, 0xee));
        _mm256_storeu_ps(out + 2 * channels, _mm256_shuffle_ps(c, d, 0x44));
        _mm256_storeu_ps(out + 3 * channels, _mm256_shuffle_ps(c, d, 0xee));
    }
}

#else
#define vector_tile portable_tile
#endif

INLINE void interleave(const float *planes, float *out, const int64_t shape[3],
                       void tile(const float *, ptrdiff_t, float *, ptrdiff_t)) {
    ptrdiff_t channels = shape[1], pixels = shape[2];
    for (int64_t row = 0; row < shape[0]; row++, planes += channels * pixels, out += channels * pixels) {
        for (ptrdiff_t pixel = 0; pixel < pixels; pixel += SIDE)
            for (ptrdiff_t c = 0; c < channels; c += SIDE)
                tile(planes + c * pixels + pixel, pixels, out + pixel * channels + c, channels);
    }
}

WITH_AVX2 static void vector_interleave(const float *planes, float *out, const int64_t shape[3]) {
    interleave(planes, out, shape, vector_tile);
}

void vg_interleave(const float *planes, float *out, const int64_t shape[3], int portable) {
    if (uses_avx2(portable))
        vector_interleave(planes, out, shape);
    else
        interleave(planes, out, shape, portable_tile);
}

/* The checksums of zlib's streams and of PNG's chunks. */
#include "vector.h"

enum { MODULUS = 65521, MOST_UNREDUCED = 5552 };

static uint32_t portable_adler(uint32_t before, const uint8_t *bytes, size_t count) {
    uint64_t a = before & 0xffff, b = before >> 16;
    while (count >= LANES) {
        uint32_t sums[LANES] = {0}, nested[LANES] = {0};
        for (int vector = 0; vector < MOST_UNREDUCED && count >= LANES; vector++, count -= LANES, bytes += LANES) {
            AS_A_LOOP for (int i = 0; i < LANES; i++) nested[i] += sums[i] += bytes[i];
            b += a * LANES;
        }
        for (uint64_t i = 0; i < LANES; i++) a += sums[i], b += (uint64_t)LANES * nested[i] - i * sums[i];
        a %= MODULUS, b %= MODULUS;
    }
    while (count--) b += a += *bytes++;
    return (uint32_t)(b % MODULUS << 16 | a % MODULUS);
}

/* The remainder of each byte that is followed by 0 to 7 zero bytes. */
static uint32_t remainders[8][256];

__attribute__((constructor)) static void fill_remainders(void) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        for (uint32_t bit = 0, value = byte; bit < 64; bit++)
            remainders[bit / 8][byte] = value = value >> 1 ^ (value & 1 ? 0xedb88320 : 0);
    }
}

static uint32_t portable_crc(uint32_t crc, const uint8_t *bytes, size_t count) {
    for (; count >= 8; count -= 8, bytes += 8) {
        uint64_t word = little_endian(bytes) ^ crc;
        crc = 0;
        UNROLLED for (int i = 0; i < 8; i++) crc ^= remainders[7 - i][word >> 8 * i & 255];
    }
    while (count--) crc = crc >> 8 ^ remainders[0][(crc ^ *bytes++) & 255];
    return crc;
}

#ifdef __x86_64__

WITH_AVX2 static uint32_t vector_adler(uint32_t before, const uint8_t *bytes, size_t count) {
    const __m256i weights = _mm256_set_epi8(1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21,
                                            22, 23, 24, 25, 26, 27, 28, 29, 30, 31, 32);
    uint64_t a = before & 0xffff, b = before >> 16;
    while (count >= LANES) {
        __m256i zero = _mm256_setzero_si256(), sums = zero, nested = zero, weighed = zero;
        size_t length = (count / LANES < MOST_UNREDUCED ? count / LANES : MOST_UNREDUCED) * LANES;
        _Pragma("GCC unroll 4") for (size_t at = 0; at < length; at += LANES) {
            __m256i vector = _mm256_loadu_si256((const void *)(bytes + at));
            nested = _mm256_add_epi64(nested, sums);
            sums = _mm256_add_epi64(sums, _mm256_sad_epu8(vector, zero));
            weighed = _mm256_add_epi32(weighed,
                                       _mm256_madd_epi16(_mm256_maddubs_epi16(vector, weights), _mm256_set1_epi16(1)));
        }
        b += a * length, bytes += length, count -= length;
        for (int i = 0; i < 4; i++) {
            a += (uint64_t)sums[i];
            b += (uint64_t)(LANES * nested[i] + (weighed[i] >> 32) + (weighed[i] & 0xffffffff));
        }
        a %= MODULUS, b %= MODULUS;
    }
    return portable_adler((uint32_t)(b << 16 | a), bytes, count);
}

/* Folds each 64 bytes onto the next, which leaves the remainder unchanged. Every processor with AVX2 has PCLMUL. */
__attribute__((target("avx2,pclmul"))) static uint32_t vector_crc(uint32_t crc, const uint8_t *bytes, size_t count) {
    __m128i held[4], powers = _mm_set_epi64x(0x1c6e41596, 0x154442bd4);
    if (count < sizeof held) return portable_crc(crc, bytes, count);
    memcpy(held, bytes, sizeof held);
    held[0] ^= _mm_cvtsi32_si128((int)crc);
    while (bytes += sizeof held, (count -= sizeof held) >= sizeof held) {
        UNROLLED for (int i = 0; i < 4; i++)
            held[i] = _mm_clmulepi64_si128(held[i], powers, 0) ^ _mm_clmulepi64_si128(held[i], powers, 0x11) ^
                      _mm_loadu_si128((const __m128i *)(const void *)bytes + i);
    }
    return portable_crc(portable_crc(0, (const uint8_t *)held, sizeof held), bytes, count);
}

#else
#define vector_adler portable_adler
#define vector_crc portable_crc
#endif

uint32_t adler_32(uint32_t before, const uint8_t *bytes, size_t count, int portable) {
    return (uses_avx2(portable) ? vector_adler : portable_adler)(before, bytes, count);
}

uint32_t crc_32(const uint8_t *bytes, size_t count, int portable) {
    return ~(uses_avx2(portable) ? vector_crc : portable_crc)(UINT32_MAX, bytes, count);
}

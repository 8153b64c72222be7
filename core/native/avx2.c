/* The form for x86-64 processors with AVX2 and BMI2. portable.c says plainly what each function computes. */
#include "form.h"

#ifdef __x86_64__

#include <cpuid.h>
#include <immintrin.h>

#define KERNEL __attribute__((target("avx2,bmi,bmi2")))

#include "loops.h"
#include "scan.h"

typedef __m256i Vector;

KERNEL INLINE Vector load(const void *at) { return _mm256_loadu_si256(at); }
KERNEL INLINE void store(void *at, Vector value) { _mm256_storeu_si256(at, value); }
KERNEL INLINE Vector pair_of(int a, int b) { return _mm256_set1_epi32((int)((uint16_t)a | (uint32_t)b << 16)); }

/* Sixteen lanes of 32 bits, or of two 16-bit values each. */
typedef struct {
    Vector low, high;
} Wide;

KERNEL INLINE Wide zip(Vector a, Vector b) { return (Wide){_mm256_unpacklo_epi16(a, b), _mm256_unpackhi_epi16(a, b)}; }

KERNEL INLINE Wide add(Wide a, Wide b) {
    return (Wide){_mm256_add_epi32(a.low, b.low), _mm256_add_epi32(a.high, b.high)};
}

KERNEL INLINE Wide subtract(Wide a, Wide b) {
    return (Wide){_mm256_sub_epi32(a.low, b.low), _mm256_sub_epi32(a.high, b.high)};
}

KERNEL INLINE Wide weighted(Wide zipped, Vector weights) {
    return (Wide){_mm256_madd_epi16(zipped.low, weights), _mm256_madd_epi16(zipped.high, weights)};
}

KERNEL INLINE Wide half_of(int shift) {
    return (Wide){_mm256_set1_epi32(1 << (shift - 1)), _mm256_set1_epi32(1 << (shift - 1))};
}

KERNEL INLINE Vector narrowed(Wide sums, int shift) {
    return _mm256_packs_epi32(_mm256_srai_epi32(sums.low, shift), _mm256_srai_epi32(sums.high, shift));
}

/* ZIGZAG of each byte, which must be below 64. */
KERNEL INLINE Vector zigzag(Vector k) {
    Vector quarters[4];
    UNROLLED for (int i = 0; i < 4; i++)
        quarters[i] = _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)ZIGZAG + i)), k);
    Vector is_odd = _mm256_slli_epi16(k, 3), is_late = _mm256_slli_epi16(k, 2);
    return _mm256_blendv_epi8(_mm256_blendv_epi8(quarters[0], quarters[1], is_odd),
                              _mm256_blendv_epi8(quarters[2], quarters[3], is_odd), is_late);
}

/* The running sums of eight lanes. */
KERNEL INLINE Vector running_sums(Vector v) {
    v = _mm256_add_epi32(v, _mm256_slli_si256(v, 4));
    v = _mm256_add_epi32(v, _mm256_slli_si256(v, 8));
    return _mm256_add_epi32(v, _mm256_shuffle_epi32(_mm256_permute2x128_si256(v, v, 0x08), 0xFF));
}

KERNEL INLINE void store_both(int16_t *out, ptrdiff_t block, uint32_t places, uint32_t values) {
    out[block + (places >> 16)] = (int16_t)(values >> 16), out[block + (uint16_t)places] = (int16_t)values;
}

KERNEL INLINE ptrdiff_t store_tokens(const uint32_t *tokens, const uint32_t *bits, int count, int16_t *out,
                                     ptrdiff_t block) {
    typedef uint32_t Unsigned __attribute__((vector_size(LANES)));
    typedef int32_t Signed __attribute__((vector_size(LANES)));
    /* For each token, the first coefficient above the last; and likewise their offsets from `block`. */
    uint32_t values[STORED_AT_ONCE], places[STORED_AT_ONCE];
    Unsigned before = {0};
    for (int i = 0; i < count; i += 8) {
        Unsigned token = (Unsigned)load(tokens + i), extra = token >> EXTRA_AT & 15, node = token >> NODE_AT;
        Unsigned top = (Unsigned)_mm256_sllv_epi32(load(bits + i), (Vector)((token & LENGTH_MASK) - extra));
        Unsigned sign = (Unsigned)((Signed)top >= 0);
        Unsigned last = ((Unsigned)_mm256_srlv_epi32((Vector)(top ^ sign), (Vector)(32 - extra)) ^ sign) - sign;
        Signed first = (Signed)(token << (32 - NODE_AT)) >> (16 - NODE_AT + FIRST_AT);
        store(values + i, _mm256_blend_epi16((Vector)last, (Vector)first, 0xAA));

        Unsigned numbers = ((node - (token >> GAP_AT & 15)) << 16 | node) & 0x003F003F;
        Unsigned moves = (Unsigned)running_sums((Vector)((Unsigned)(numbers == 0) & 0x00400040));
        store(places + i, (Vector)((Unsigned)zigzag((Vector)numbers) + moves + before));
        before += (Unsigned)_mm256_permutevar8x32_epi32((Vector)moves, _mm256_set1_epi32(7));
    }
    /* Where speculative store bypass is disabled, as in many virtual machines, a load waits for the addresses of all
     * earlier stores. So several places are loaded at a time. */
    int i = 0;
    for (; i + 4 <= count; i += 4) {
        uint32_t place[4], value[4];
        UNROLLED for (int k = 0; k < 4; k++) {
            place[k] = places[i + k], value[k] = values[i + k];
            __asm__ volatile("" : "+r"(place[k]), "+r"(value[k]));
        }
        UNROLLED for (int k = 0; k < 4; k++) store_both(out, block, place[k], value[k]);
    }
    for (; i < count; i++) store_both(out, block, places[i], values[i]);
    return block + (places[count - 1] & 0xFFC0);
}

/* Each half of a vector holds a row of one block. */
KERNEL INLINE void idct_pass(Vector v[8], int shift) {
    Wide first = zip(_mm256_add_epi16(v[0], v[4]), _mm256_sub_epi16(v[0], v[4]));
    Wide sum = add(weighted(first, pair_of(UNIT, 0)), half_of(shift));
    Wide difference = add(weighted(first, pair_of(0, UNIT)), half_of(shift));
    Wide in26 = zip(v[2], v[6]), in17 = zip(v[1], v[7]), in35 = zip(v[3], v[5]);
    Wide sums = zip(_mm256_add_epi16(v[3], v[7]), _mm256_add_epi16(v[1], v[5]));
    Wide outer = weighted(in26, pair_of(OUTER_2, OUTER_6)), inner = weighted(in26, pair_of(INNER_2, INNER_6));
    Wide a = weighted(sums, pair_of(SHARED_A_37, SHARED_A_15)), b = weighted(sums, pair_of(SHARED_B_37, SHARED_B_15));
    Wide even[4] = {add(sum, outer), add(difference, inner), subtract(difference, inner), subtract(sum, outer)};
    Wide odd[4] = {
        add(a, weighted(in17, pair_of(ODD_0_1, ODD_0_7))), add(b, weighted(in35, pair_of(ODD_1_3, ODD_1_5))),
        add(a, weighted(in35, pair_of(ODD_2_3, ODD_2_5))), add(b, weighted(in17, pair_of(ODD_3_1, ODD_3_7)))};
    UNROLLED for (int y = 0; y < 4; y++) {
        v[y] = narrowed(add(even[y], odd[y]), shift);
        v[7 - y] = narrowed(subtract(even[y], odd[y]), shift);
    }
}

KERNEL INLINE void transpose_words(Vector v[8]) {
    UNROLLED for (int round = 0; round < 3; round++) {
        Wide zipped[4] = {zip(v[0], v[4]), zip(v[1], v[5]), zip(v[2], v[6]), zip(v[3], v[7])};
        UNROLLED for (int i = 0; i < 4; i++) v[2 * i] = zipped[i].low, v[2 * i + 1] = zipped[i].high;
    }
}

/* Transposes the 4 x 4 bytes in each half. */
KERNEL INLINE Vector transposed_fours(Vector v) {
    __m128i order = _mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    return _mm256_shuffle_epi8(v, _mm256_broadcastsi128_si256(order));
}

/* One round of a transposition of bytes, in each half of `count` vectors. */
KERNEL INLINE void interleave_halves(Vector *v, int count) {
    Vector out[16];
    UNROLLED for (int i = 0; i < count / 2; i++) {
        out[2 * i] = _mm256_unpacklo_epi8(v[i], v[count / 2 + i]);
        out[2 * i + 1] = _mm256_unpackhi_epi8(v[i], v[count / 2 + i]);
    }
    UNROLLED for (int i = 0; i < count; i++) v[i] = out[i];
}

/* Dequantises a pair into `v`. Returns the union of its bits below the first row. */
KERNEL INLINE Vector load_pair(Pairs pairs, int pair, const BlockPair *quantisation, Vector v[8]) {
    const __m128i *first = (const void *)(pairs.first + pair * pairs.step), *second = first + pairs.second / 8;
    Vector below_first_row = _mm256_setzero_si256();
    UNROLLED for (int y = 0; y < 8; y++) {
        Vector row = _mm256_loadu2_m128i(second + y, first + y);
        if (y) below_first_row = _mm256_or_si256(below_first_row, row);
        v[y] = _mm256_mullo_epi16(row, load(quantisation->rows[y]));
    }
    return below_first_row;
}

KERNEL static void idct(Pairs pairs, const BlockPair *quantisation, uint8_t *out, ptrdiff_t stride) {
    for (int pair = 0; pair < pairs.count; pair++, out += 16) {
        Vector v[8];
        Vector is_flat = _mm256_cmpeq_epi64(load_pair(pairs, pair, quantisation, v), _mm256_setzero_si256());
        is_flat = _mm256_and_si256(is_flat, _mm256_shuffle_epi32(is_flat, _MM_SHUFFLE(1, 0, 3, 2)));
        v[0] = _mm256_blendv_epi8(v[0], _mm256_srai_epi16(_mm256_slli_epi16(v[0], 2), 2), is_flat);

        idct_pass(v, FIRST_SHIFT);
        transpose_words(v);
        idct_pass(v, SECOND_SHIFT);
        UNROLLED for (int i = 0; i < 4; i++)
            v[i] = _mm256_xor_si256(_mm256_packs_epi16(v[2 * i], v[2 * i + 1]), _mm256_set1_epi8(-128));
        UNROLLED for (int round = 0; round < 3; round++) interleave_halves(v, 4);
        UNROLLED for (int i = 0; i < 4; i++) {
            Vector rows = _mm256_permute4x64_epi64(v[i], _MM_SHUFFLE(3, 1, 2, 0));
            _mm256_storeu2_m128i((void *)(out + (2 * i + 1) * stride), (void *)(out + 2 * i * stride), rows);
        }
    }
}

/* As reduced_pass. The weights are negated, since the largest one fits 16 bits only so. */
KERNEL INLINE void reducing_pass(const Vector v[8], int side, int shift, Wide out[4]) {
    UNROLLED for (int i = 0; i < side / 2; i++) {
        Wide terms[4];
        UNROLLED for (int k = 0; k < 4; k++)
            terms[k] = weighted(zip(v[k], v[k + 4]), side == 4 ? pair_of(-TO_FOUR[i][k], -TO_FOUR[i][k + 4])
                                                               : pair_of(-TO_TWO[k], -TO_TWO[k + 4]));
        Wide even = subtract(half_of(shift), side == 4 ? add(terms[0], terms[2]) : terms[0]);
        Wide odd = add(terms[1], terms[3]);
        out[i] = subtract(even, odd), out[side - 1 - i] = add(even, odd);
    }
}

/* As reduce_pair. Where a vector has room for more than `side` rows or columns, they are repeated. */
KERNEL INLINE void reduce_vectors(Vector v[8], int side, uint8_t *out, ptrdiff_t stride) {
    int first = FIRST_SHIFT + 4 / side, second = SECOND_SHIFT + 4 / side;
    Wide sums[4];
    reducing_pass(v, side, first, sums);
    UNROLLED for (int y = 0; y < 8; y++) { /* These wrap, and do not saturate. */
        Wide sum = sums[y % side];
        v[y] = narrowed((Wide){_mm256_slli_epi32(sum.low, 16 - first), _mm256_slli_epi32(sum.high, 16 - first)}, 16);
    }
    transpose_words(v);
    reducing_pass(v, side, second, sums);
    Vector bytes = _mm256_packs_epi16(narrowed((Wide){sums[0].low, sums[1].low}, second),
                                      narrowed((Wide){sums[side - 2].low, sums[side - 1].low}, second));
    uint8_t samples[2][4][4];
    store(samples, _mm256_xor_si256(transposed_fours(bytes), _mm256_set1_epi8(-128)));
    UNROLLED for (int y = 0; y < side; y++)
        for (int i = 0; i < 2; i++) memcpy(out + y * stride + i * side, samples[i][y], (size_t)side);
}

KERNEL static void reduce_pairs(Pairs pairs, const BlockPair *quantisation, int side, uint8_t *out, ptrdiff_t stride) {
    if (side == 1) reduced_idct(pairs, quantisation, 1, out, stride);
    for (int pair = 0; pair < pairs.count && side > 1; pair++, out += 2 * side) {
        Vector v[8];
        load_pair(pairs, pair, quantisation, v);
        if (side == 4) reduce_vectors(v, 4, out, stride);
        if (side == 2) reduce_vectors(v, 2, out, stride);
    }
}

/* For each of 16 samples, `own` times itself plus `other` times its left neighbour; and the same with its right one. */
KERNEL INLINE Wide with_neighbours(const uint8_t *samples, int own, int other) {
    Vector around = _mm256_loadu2_m128i((const void *)(samples + 7), (const void *)(samples - 1));
    Vector left = _mm256_set_epi64x(0x0708060705060405, 0x0304020301020001, 0x0708060705060405, 0x0304020301020001);
    Vector right = _mm256_add_epi16(left, _mm256_set1_epi16(0x0200));
    Vector weights = _mm256_set1_epi16((int16_t)(other << 8 | own));
    return (Wide){_mm256_maddubs_epi16(_mm256_shuffle_epi8(around, left), weights),
                  _mm256_maddubs_epi16(_mm256_shuffle_epi8(around, right), weights)};
}

KERNEL static void upsample(const uint8_t *near, const uint8_t *far, int count, int even_bias, int odd_bias,
                            uint8_t *out) {
    for (int x = 0; x < count; x += 16) {
        Wide nearer = with_neighbours(near + x, 9, 3), further = with_neighbours(far + x, 3, 1);
        Vector even = _mm256_add_epi16(nearer.low, further.low), odd = _mm256_add_epi16(nearer.high, further.high);
        even = _mm256_srli_epi16(_mm256_add_epi16(even, _mm256_set1_epi16((int16_t)even_bias)), 4);
        odd = _mm256_srli_epi16(_mm256_add_epi16(odd, _mm256_set1_epi16((int16_t)odd_bias)), 4);
        store(out + 2 * x, _mm256_or_si256(even, _mm256_slli_epi16(odd, 8)));
    }
}

KERNEL INLINE Vector widened(Vector bytes, int half) {
    return half ? _mm256_unpackhi_epi8(bytes, _mm256_setzero_si256())
                : _mm256_unpacklo_epi8(bytes, _mm256_setzero_si256());
}

KERNEL static void to_rgb(const uint8_t *y, const uint8_t *cb, const uint8_t *cr, int count, uint8_t *const rgb[3]) {
    uint8_t *const planes[3] = {rgb[0], rgb[1], rgb[2]};
    for (int x = 0; x < count; x += LANES) {
        Vector out[3][2];
        UNROLLED for (int half = 0; half < 2; half++) {
            Vector luma = widened(load(y + x), half);
            Vector b = _mm256_sub_epi16(widened(load(cb + x), half), _mm256_set1_epi16(128));
            Vector r = _mm256_sub_epi16(widened(load(cr + x), half), _mm256_set1_epi16(128));
            Vector green = narrowed(add(weighted(zip(b, r), pair_of(-22554, 18734)), half_of(16)), 16);
            /* With 15 fractional bits, red's and blue's weights round every byte as they do with 16. */
            Vector red = _mm256_mulhrs_epi16(r, _mm256_set1_epi16(13173));
            Vector blue = _mm256_mulhrs_epi16(b, _mm256_set1_epi16(25297));
            out[0][half] = _mm256_add_epi16(_mm256_add_epi16(luma, r), red);
            out[1][half] = _mm256_add_epi16(_mm256_sub_epi16(luma, r), green);
            out[2][half] = _mm256_add_epi16(_mm256_add_epi16(luma, b), blue);
        }
        UNROLLED for (int c = 0; c < 3; c++) store(planes[c] + x, _mm256_packus_epi16(out[c][0], out[c][1]));
    }
}

/* As in `over`. Dividing by 255 is a multiplication. */
KERNEL INLINE Vector scaled(Vector levels, Vector alpha) {
    Vector halves[2];
    UNROLLED for (int half = 0; half < 2; half++) {
        Vector product = _mm256_mullo_epi16(widened(levels, half), widened(alpha, half));
        halves[half] = _mm256_mulhi_epu16(_mm256_add_epi16(product, _mm256_set1_epi16(128)), _mm256_set1_epi16(257));
    }
    return _mm256_packus_epi16(halves[0], halves[1]);
}

KERNEL static void separate_renders(const uint8_t *pixels, int channels, int32_t background, int count,
                                    uint8_t *const planes[3]) {
    if (channels != 4 || background < 0 || count < LANES) {
        separate(pixels, channels, background, count, planes);
        return;
    }
    for (int next = 0; next < count; next += LANES) {
        ptrdiff_t x = min(next, count - LANES); /* The last vector overlaps the one before it. */
        Vector v[4];
        UNROLLED for (int i = 0; i < 4; i++) {
            const __m128i *quarter = (const void *)(pixels + 4 * x + 16 * i);
            v[i] = transposed_fours(_mm256_loadu2_m128i(quarter + 4, quarter));
        }
        Vector rg[2] = {_mm256_unpacklo_epi32(v[0], v[1]), _mm256_unpacklo_epi32(v[2], v[3])};
        Vector ba[2] = {_mm256_unpackhi_epi32(v[0], v[1]), _mm256_unpackhi_epi32(v[2], v[3])};
        Vector rgb[3] = {_mm256_unpacklo_epi64(rg[0], rg[1]), _mm256_unpackhi_epi64(rg[0], rg[1]),
                         _mm256_unpacklo_epi64(ba[0], ba[1])};
        Vector alpha = _mm256_unpackhi_epi64(ba[0], ba[1]), clear = _mm256_xor_si256(alpha, _mm256_set1_epi8(-1));
        bool is_opaque = _mm256_testz_si256(clear, clear), is_empty = _mm256_testz_si256(alpha, alpha);
        UNROLLED for (int c = 0; c < 3; c++) {
            Vector behind = _mm256_set1_epi8((char)(background >> 8 * c));
            if (!is_opaque) rgb[c] = is_empty ? behind : _mm256_adds_epu8(scaled(rgb[c], alpha), scaled(behind, clear));
            store(planes[c] + x, rgb[c]);
        }
    }
}

KERNEL static void to_columns(const uint8_t *rows, ptrdiff_t stride, int count, uint8_t *columns) {
    for (ptrdiff_t x = 0; x < count; x += GROUP) {
        Vector v[GROUP];
        const uint8_t *row = rows + x;
        UNROLLED for (int y = 0; y < GROUP; y++, row += stride)
            v[y] = _mm256_loadu2_m128i((const void *)(row + GROUP * stride), (const void *)row);
        UNROLLED for (int round = 0; round < 4; round++) interleave_halves(v, GROUP);
        UNROLLED for (int i = 0; i < GROUP; i++) store(columns + (x + i) * LANES, v[i]);
    }
}

KERNEL static void to_rows(const uint8_t *columns, int count, uint8_t *rows, ptrdiff_t stride) {
    for (ptrdiff_t x = 0; x < count; x += GROUP) {
        Vector v[GROUP];
        uint8_t *row = rows + x;
        UNROLLED for (int i = 0; i < GROUP; i++) v[i] = load(columns + (x + i) * LANES);
        UNROLLED for (int round = 0; round < 4; round++) interleave_halves(v, GROUP);
        UNROLLED for (int y = 0; y < GROUP; y++, row += stride)
            _mm256_storeu2_m128i((void *)(row + GROUP * stride), (void *)row, v[y]);
    }
}

KERNEL INLINE Vector broadcast(const int16_t pair[2]) {
    int32_t both;
    memcpy(&both, pair, sizeof both);
    return _mm256_set1_epi32(both);
}

/* Two lines times the high and the low halves of their weights, for the first and the second half of the lanes. */
typedef struct {
    Wide high[2], low[2];
} Products;

KERNEL INLINE Products products(const uint8_t *line, ptrdiff_t stride, const Weights *weights) {
    Vector a = load(line), b = load(line + stride), high = broadcast(weights->high), low = broadcast(weights->low);
    Vector first = _mm256_unpacklo_epi8(a, b), second = _mm256_unpackhi_epi8(a, b);
    Wide zipped[2] = {{widened(first, 0), widened(first, 1)}, {widened(second, 0), widened(second, 1)}};
    return (Products){{weighted(zipped[0], high), weighted(zipped[1], high)},
                      {weighted(zipped[0], low), weighted(zipped[1], low)}};
}

KERNEL INLINE Vector blend(const uint8_t *line, ptrdiff_t stride, const Weights *weights, int pairs) {
    Products sums = products(line, stride, weights);
    for (int i = 1; i < pairs; i++) {
        Products more = products(line + 2 * i * stride, stride, weights + i);
        UNROLLED for (int half = 0; half < 2; half++) {
            sums.high[half] = add(sums.high[half], more.high[half]);
            sums.low[half] = add(sums.low[half], more.low[half]);
        }
    }
    Vector words[2];
    UNROLLED for (int half = 0; half < 2; half++) {
        Wide high = {_mm256_slli_epi32(sums.high[half].low, HALF_BITS),
                     _mm256_slli_epi32(sums.high[half].high, HALF_BITS)};
        words[half] = narrowed(add(add(high, sums.low[half]), half_of(WEIGHT_BITS)), WEIGHT_BITS);
    }
    return _mm256_packus_epi16(words[0], words[1]);
}

KERNEL static void blend_columns(const uint8_t *columns, int origin, const Taps *taps, int count, uint8_t *out) {
    for (const Taps *last = taps + count; taps < last; taps++, out += LANES)
        store(out, blend(columns + (ptrdiff_t)(taps->first - origin) * LANES, LANES, taps->weights,
                         (taps->count + 1) >> 1));
}

KERNEL static void blend_rows(const uint8_t *rows, ptrdiff_t stride, int origin, const Taps *taps, int width,
                              uint8_t *out) {
    const uint8_t *first = rows + (taps->first - origin) * stride;
    const Weights *weights = taps->weights;
    int pairs = (taps->count + 1) >> 1;
    for (int x = 0; x < width; x += LANES) store(out + x, blend(first + x, stride, weights, pairs));
}

static const Form form = {"avx2",           skim,       decode,  idct,          reduce_pairs, upsample, to_rgb,
                          separate_renders, to_columns, to_rows, blend_columns, blend_rows,   emit};

static bool is_supported;
static Form widest;

/* Once, when the library is loaded: in a virtual machine, asking the processor takes as long as a small picture. */
__attribute__((constructor)) static void ask_the_processor(void) {
    enum { SAVES_VECTORS = 6, WANTED = bit_AVX2 | bit_BMI | bit_BMI2 };
    unsigned a, b, c, d;
    if (!__get_cpuid(1, &a, &b, &c, &d) || !(c & bit_OSXSAVE)) return;
    __asm__("xgetbv" : "=a"(a), "=d"(d) : "c"(0));
    if ((a & SAVES_VECTORS) != SAVES_VECTORS) return;
    is_supported = __get_cpuid_count(7, 0, &a, &b, &c, &d) && (b & WANTED) == WANTED;
    widest = form;
    if (is_supported) widen(&widest);
}

const Form *x86_form(bool may_widen) { return !is_supported ? NULL : may_widen ? &widest : &form; }

#else

const Form *x86_form(bool may_widen) { return (void)may_widen, NULL; }

#endif

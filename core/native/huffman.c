/* Look-up tables for a Huffman code. jpeg.h describes their entries. */
#include <string.h>

#include "jpeg.h"

/* Larger coefficients cannot come from 8-bit samples. Declining them bounds the bits that one look-up drops. */
enum { WIDEST_DC = 11, WIDEST_AC = 10, SIXTEEN_ZEROS = 0xF0 };

/* The low half of a symbol's entry. */
static uint32_t effect(bool is_dc, int symbol, int length) {
    int extra = symbol & 15;
    if (is_dc) return symbol > WIDEST_DC ? UNKNOWN : (uint32_t)(length + extra);
    if (extra > WIDEST_AC) return UNKNOWN;
    if (!extra && symbol != SIXTEEN_ZEROS) return (uint32_t)length | ENDS_BLOCK;
    return (uint32_t)(length + extra) | (uint32_t)(symbol / 16 + 1) << COUNT_BITS;
}

/* The high half of a symbol's entry. Extra bits that start with 0 stand for a negative number. */
static uint32_t bias(int symbol, uint32_t word, bool is_positive) {
    int extra = symbol & 15;
    return ((is_positive ? 0 : 1 - (1u << extra)) - (word << extra)) << 16;
}

uint32_t search_code(const Code *code, uint64_t bits) {
    uint32_t top = (uint32_t)(bits >> (64 - LONGEST_CODE));
    if (top >= code->limit[LONGEST_CODE]) return UNKNOWN;
    int length = 1;
    for (int shorter = 0; shorter < LONGEST_CODE; shorter++) length += top >= code->limit[shorter + 1];
    uint32_t word = top >> (LONGEST_CODE - length);
    int symbol = code->symbols[(int32_t)word + code->shift[length]];
    return effect(code->is_dc, symbol, length) | bias(symbol, word, bits << length >> 63);
}

static void build_one(StoredCode stored, Code *code) {
    uint32_t *entry = code->one, word = 0;
    const uint8_t *symbol = code->symbols;
    /* The index must hold the first extra bit too. */
    for (int length = 1; length < ONE_BITS; length++, word *= 2) {
        for (int i = 0; i < stored[length - 1]; i++, word++, symbol++) {
            for (int is_positive = 0; is_positive < 2; is_positive++) {
                uint32_t value = effect(code->is_dc, *symbol, length) | bias(*symbol, word, is_positive);
                for (int copies = 1 << (ONE_BITS - length - 1); copies; copies--) *entry++ = value;
            }
        }
    }
    while (entry < code->one + (1 << ONE_BITS)) *entry++ = UNKNOWN;
}

INLINE Two two_of(uint32_t effect, int16_t first, int gap) {
    return (Two){(uint16_t)effect, (uint16_t)(effect >> 16), first, (int8_t)gap, (uint8_t)(-effect % 64)};
}

static void build_two(Code *code) {
    for (uint32_t index = 0; index < 1 << ONE_BITS;) {
        uint32_t first = code->one[index], length = first % (1 << COUNT_BITS), span = 1, paired = 0;
        if (!(first & (ENDS_BLOCK | UNKNOWN)) && length + 1 < ONE_BITS) {
            /* Shorter codes come first, so those that fit after this symbol are a run. */
            uint32_t left = ONE_BITS - length, word = index >> left;
            span = 1u << left, paired = code->limit[left - 1] >> (LONGEST_CODE - left);
            for (uint32_t rest = 0; rest < paired; rest++) {
                uint32_t second = code->one[rest << length];
                uint32_t both = second + (uint16_t)first - (word << second % (1 << COUNT_BITS) << 16);
                int passed = (uint8_t)(second >> COUNT_BITS);
                code->two[index + rest] = two_of(both, (int16_t)(word + (first >> 16)), passed);
            }
        }
        Two lone = two_of(first, 0, first & ENDS_BLOCK ? -1 : 0);
        for (uint32_t rest = paired; rest < span; rest++) code->two[index + rest] = lone;
        index += span;
    }
}

/* The table for an index of n bits is, for each first symbol, its effect plus the table for the bits that it leaves.
 * `smaller` holds the tables for fewer bits. The one for n bits starts at index 2^n. */
static void build_many(StoredCode stored, const Code *code, int index_bits, const uint16_t *restrict smaller,
                       uint16_t unknown, uint16_t *restrict table) {
    uint16_t *entry = table;
    const uint8_t *symbol = code->symbols;
    for (int length = 1; length <= index_bits; length++) {
        for (int i = 0; i < stored[length - 1]; i++, symbol++) {
            uint16_t first = (uint16_t)effect(false, *symbol, length);
            int left = index_bits - first % (1 << COUNT_BITS), span = 1 << (index_bits - length);
            if (first >= ENDS_BLOCK || left <= 0) {
                for (int k = 0; k < span; k++) entry[k] = first == UNKNOWN ? unknown : first;
            } else {
                for (int k = 0; k < 1 << left; k++) entry[k] = (uint16_t)(first + smaller[(1 << left) + k]);
                for (int done = 1 << left; done < span; done *= 2)
                    memcpy(entry + done, entry, (size_t)done * sizeof *entry);
            }
            entry += span;
        }
    }
    while (entry < table + (1 << index_bits)) *entry++ = unknown;
}

bool build_code(StoredCode stored, bool is_dc, Code *code) {
    code->is_dc = is_dc;
    code->symbols = stored + LONGEST_CODE;
    int32_t word = 0, symbols = 0;
    for (int length = 1; length <= LONGEST_CODE; length++, word *= 2) {
        code->shift[length] = symbols - word;
        word += stored[length - 1], symbols += stored[length - 1];
        if (word >= 1 << length) return false; /* The standard reserves the word of all ones. */
        code->limit[length] = (uint32_t)word << (LONGEST_CODE - length);
    }
    for (int i = 0; i < symbols && is_dc; i++)
        if (code->symbols[i] > 15) return false;
    build_one(stored, code);
    if (is_dc) return symbols;

    build_two(code);
    uint16_t smaller[1 << MANY_BITS];
    for (int bits = 1; bits < MANY_BITS; bits++) build_many(stored, code, bits, smaller, 0, smaller + (1 << bits));
    build_many(stored, code, MANY_BITS, smaller, UNKNOWN, code->many);
    return symbols;
}

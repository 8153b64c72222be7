/* Entropy decoding. Each form includes this file, after defining KERNEL as its functions' attributes.
 *
 * The speed is set by a chain of dependent steps: index a table by the next bits, load the entry, shift the bits by
 * it. All else stays off that chain. One integer, `state`, holds the number of bits at hand in its low COUNT_BITS, and
 * above them the number of the block's coefficients that are left, less one. Subtracting an entry updates both, and
 * the result is negative whenever something other than the next look-up is due.
 *
 * Skimming and decoding accept exactly the same streams, so that a file is regular for every crop or for none.
 */
#include <string.h>

#include "jpeg.h"

enum { COUNT_MASK = (1 << COUNT_BITS) - 1, AFTER_DC = 62 << COUNT_BITS };

typedef struct {
    const uint8_t *next;
    uint64_t bits;
    int32_t state;
} Reader;

/* Leaves at least 56 bits, which is enough for any two entries. */
KERNEL INLINE void refill(Reader *reader) {
    uint64_t word;
    memcpy(&word, reader->next, sizeof word);
#if __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
    word = __builtin_bswap64(word);
#endif
    reader->bits |= word >> (reader->state & COUNT_MASK);
    reader->next += ~(uint32_t)reader->state >> 3 & 7;
    reader->state |= 56;
}

/* Applies an entry. For one of `one`, the low 16 bits of the result are the coefficient. */
KERNEL INLINE uint32_t take(Reader *reader, uint32_t entry) {
    uint32_t dropped = (uint32_t)(reader->bits >> (-entry & COUNT_MASK));
    reader->bits <<= entry & COUNT_MASK;
    reader->state -= (uint16_t)entry;
    return dropped + (entry >> 16);
}

KERNEL INLINE uint32_t look_up(const Code *code, uint64_t bits) {
    uint32_t entry = code->one[bits >> (64 - ONE_BITS)];
    return UNLIKELY(entry & UNKNOWN) ? search_code(code, bits) : entry;
}

KERNEL INLINE bool met_end_code(int32_t state) { return (uint32_t)(state + ENDS_BLOCK) < AFTER_DC + COUNT_MASK + 1; }
KERNEL INLINE bool met_last_coefficient(int32_t state) { return state >> COUNT_BITS == -1; }

/* Leaves enough bits for one entry of `two` or `many`. */
KERNEL INLINE bool read_dc(Reader *reader, const Code *code, uint32_t *sum) {
    refill(reader);
    uint32_t entry = look_up(code, reader->bits);
    reader->state = (reader->state & COUNT_MASK) | AFTER_DC;
    *sum += take(reader, entry);
    return !(entry & UNKNOWN);
}

KERNEL INLINE bool skim_ac(Reader *reader, const Code *code) {
    for (;;) {
        uint64_t before;
        uint32_t entry;
        for (;;) {
            take(reader, entry = code->many[(before = reader->bits) >> (64 - MANY_BITS)]);
            if (reader->state < 0) break;
            refill(reader);
            take(reader, entry = code->many[(before = reader->bits) >> (64 - MANY_BITS)]);
            if (reader->state < 0) break;
        }
        if (met_end_code(reader->state)) return true;

        /* A long code, or symbols that may have run on into the next block: take them back, and go one at a time. */
        reader->bits = before;
        reader->state += (int32_t)entry;
        do {
            refill(reader);
            take(reader, look_up(code, reader->bits));
        } while (reader->state >= 0 && entry != UNKNOWN);
        if (reader->state < 0) return met_last_coefficient(reader->state) || met_end_code(reader->state);
    }
}

/* A coefficient's offset in a pair of blocks, indexed by the number of coefficients that follow it. */
static const uint8_t PLACES[63] = {119, 118, 103, 87,  102, 117, 116, 101, 86, 71,  55,  70, 85, 100, 115, 114,
                                   99,  84,  69,  54,  39,  23,  38,  53,  68, 83,  98,  113, 112, 97, 82,  67,
                                   52,  37,  22,  7,   6,   21,  36,  51,  66, 81,  96,  80, 65, 50,  35,  20,
                                   5,   4,   19,  34,  49,  64,  48,  33,  18, 3,   2,   17, 32, 16,  1};

KERNEL INLINE void store_two(const Two *two, uint64_t bits, int32_t state, int16_t *block) {
    const uint8_t *place = PLACES + 1 + ((uint32_t)state >> COUNT_BITS);
    size_t first_place = place[two->gap], second_place = place[0];
    int16_t first = two->first, second = (int16_t)((bits >> two->shift) + two->bias);
    block[first_place] = first, block[second_place] = second;
}

/* Coefficients are stored only after the next look-up. Where speculative store bypass is disabled, as in many
 * virtual machines, a load waits for the addresses of all earlier stores, which would lengthen the chain. */
KERNEL INLINE bool decode_ac(Reader *reader, const Code *code, int16_t *block) {
    for (;;) {
        uint64_t before;
        const Two *two = &code->two[reader->bits >> (64 - ONE_BITS)], *next;
        uint32_t effect = two->effect;
        for (;;) {
            before = reader->bits;
            take(reader, effect);
            if (reader->state < 0) break;
            refill(reader);
            next = &code->two[reader->bits >> (64 - ONE_BITS)], effect = next->effect;
            store_two(two, before, reader->state, block);

            two = next, before = reader->bits;
            take(reader, effect);
            if (reader->state < 0) break;
            next = &code->two[reader->bits >> (64 - ONE_BITS)], effect = next->effect;
            store_two(two, before, reader->state, block);
            two = next;
        }
        if (met_end_code(reader->state)) {
            block[PLACES[((reader->state + ENDS_BLOCK) >> COUNT_BITS) + 1 + two->gap]] = two->first;
            return true;
        }

        reader->bits = before; /* As in skim_ac. */
        reader->state += (int32_t)effect;
        do {
            refill(reader);
            uint32_t value = take(reader, look_up(code, reader->bits));
            if (reader->state >> COUNT_BITS < -1) return met_end_code(reader->state);
            block[PLACES[(reader->state >> COUNT_BITS) + 1]] = (int16_t)value;
            if (reader->state < 0) return true;
        } while (!(effect & UNKNOWN));
    }
}

KERNEL INLINE bool read_units(Scan *scan, int place, int count, bool keeps) {
    Reader reader = {scan->next, scan->bits, scan->count};
    const Block *last = scan->block + scan->blocks;
    bool is_regular = false;
    for (int unit = place; unit < place + count; unit++) {
        for (const Block *block = scan->block; block < last; block++) {
            uint32_t *dc = &scan->dc[block->component];
            if (UNLIKELY(!read_dc(&reader, block->dc, dc))) goto stop;
            if (keeps) {
                unsigned number = (unsigned)(unit * block->across + block->column);
                int16_t *coefficients = (int16_t *)&block->row[number / 2] + number % 2 * 8;
                coefficients[0] = (int16_t)*dc;
                if (UNLIKELY(!decode_ac(&reader, block->ac, coefficients))) goto stop;
            } else if (UNLIKELY(!skim_ac(&reader, block->ac))) {
                goto stop;
            }
        }
        if (UNLIKELY((reader.next - scan->end) * 8 > (reader.state & COUNT_MASK))) goto stop;
    }
    is_regular = true;
stop:
    scan->next = reader.next, scan->bits = reader.bits, scan->count = reader.state & COUNT_MASK;
    return is_regular;
}

KERNEL static bool skim(Scan *scan, int count) { return read_units(scan, 0, count, false); }
KERNEL static bool decode(Scan *scan, int place, int count) { return read_units(scan, place, count, true); }

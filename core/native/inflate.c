/* Inflates a zlib stream (RFC 1950 and 1951).
 *
 * Filtered pixels are mostly literals with short codes. The libraries look up one code at a time, and each look-up
 * waits for the one before. Here one look-up gives all the literals that its bits hold, and the length after them.
 */
#include <stdlib.h>

#include "vector.h"

enum { WIDTH = 11, DISTANCE_WIDTH = 8, HEADER_WIDTH = 7, LONGEST = 15, SYMBOLS = 288, END_OF_BLOCK = 256 };
enum { LONGEST_REPEAT = 258 };

/* From the lowest byte up: the bits that it takes, with a flag; the number of literals; and up to six of them.
 * With a flag there are at most four. The top 16 bits are then a length's base, and from bit 12 on the bits before its
 * extra ones. A distance has no literals, so it keeps that number in their place, and its base in all 16. */
typedef uint64_t Entry;
enum { TAKEN = 63, VALUE = 64, OTHER = 128, FLAGS = VALUE | OTHER };
/* OTHER alone is a code that is longer than the table, or that does not exist. */
static const Entry END = OTHER | (Entry)1 << 48;

/* Literals that more may follow: as in their entry, but with their index in the table and their number below them. */
typedef uint64_t Run;

INLINE int literals(Entry entry) { return (int)(entry >> 8 & 255); }

typedef struct {
    Entry table[1 << WIDTH];
    uint16_t first[LONGEST + 2]; /* Where the symbols of each length start in `meanings`. */
    uint32_t ends[LONGEST + 1];  /* The code after the last one of each length. */
    Entry meanings[SYMBOLS];
} Code;

/* These give the entry of a symbol whose code has `bits`. */
static Entry length_meaning(unsigned symbol, unsigned bits) {
    if (symbol <= END_OF_BLOCK) return (symbol < END_OF_BLOCK ? 1 << 8 | symbol << 16 : END) | bits;
    unsigned n = symbol - 257, extra = n < 8 || n == 28 ? 0 : n / 4 - 1;
    unsigned base = n < 4 ? 3 + n : n == 28 ? 258 : 3 + ((4 + n % 4) << extra);
    return n > 28 ? OTHER | bits : VALUE | (bits + extra) | (Entry)(base | bits << 12) << 48;
}

static Entry distance_meaning(unsigned n, unsigned bits) {
    unsigned extra = n < 2 ? 0 : n / 2 - 1, base = n < 2 ? 1 + n : 1 + ((2 + n % 2) << extra);
    return n > 29 ? OTHER | bits : VALUE | (bits + extra) | bits << 8 | (Entry)base << 48;
}

static Entry header_meaning(unsigned symbol, unsigned bits) { return VALUE | bits | (Entry)symbol << 48; }

INLINE uint32_t reversed(uint32_t code, int length) {
    code = (code & 0x5555) << 1 | (code >> 1 & 0x5555);
    code = (code & 0x3333) << 2 | (code >> 2 & 0x3333);
    code = (code & 0x0f0f) << 4 | (code >> 4 & 0x0f0f);
    return ((code & 255) << 8 | code >> 8) >> (16 - length);
}

/* Enters each of `runs`, which have `before` bits, followed by one symbol. Returns the end of the list of runs. */
INLINE Run *extend(Entry *table, const Run *runs, const Run *end, int before, Entry last, Entry pattern, Run *listed,
                   bool may_go_on) {
    for (; runs < end; runs++) {
        Entry count = *runs & 7, index = (*runs >> 3 & 0x1fff) | pattern << before, bytes = *runs >> 16 << 16;
        if (last & FLAGS) {
            if (count <= 4) table[index] = (bytes | count << 8) + last + (Entry)before + ((Entry)before << 60);
        } else {
            bytes |= last >> 16 << (16 + 8 * count++);
            table[index] = bytes | count << 8 | ((last & TAKEN) + (Entry)before);
            *listed = bytes | index << 3 | count;
            listed += count < 6 && may_go_on;
        }
    }
    return listed;
}

/* Grows the table by one bit at a time. Each step doubles it, and enters the runs of codes that have that length. */
INLINE bool build(Code *code, int width, const uint8_t *lengths, unsigned count, Entry meaning(unsigned, unsigned)) {
    uint16_t counts[LONGEST + 1] = {0}, next[LONGEST + 1], patterns[SYMBOLS];
    for (unsigned symbol = 0; symbol < count; symbol++) counts[lengths[symbol]]++;
    code->first[1] = 0, code->ends[0] = 0;
    for (int length = 1; length <= LONGEST; length++) {
        next[length] = code->first[length];
        code->first[length + 1] = (uint16_t)(code->first[length] + counts[length]);
        code->ends[length] = 2 * code->ends[length - 1] + counts[length];
    }
    bool is_lone = code->first[LONGEST + 1] == counts[1] && counts[1] < 2;
    if (code->ends[LONGEST] != 1 << LONGEST && !is_lone) return false;
    for (unsigned symbol = 0; symbol < count; symbol++) {
        int length = lengths[symbol];
        if (!length) continue;
        int place = next[length]++;
        code->meanings[place] = meaning(symbol, (unsigned)length);
        patterns[place] = (uint16_t)reversed(code->ends[length] - (uint32_t)(code->first[length + 1] - place), length);
    }

    Run runs[1 << WIDTH], *listed = runs + 1, *starts[WIDTH + 2] = {runs, listed}; /* By their number of bits. */
    runs[0] = 0, code->table[0] = OTHER;
    for (int total = 1; total <= width; starts[++total] = listed) {
        memcpy(code->table + (1 << (total - 1)), code->table, sizeof(Entry) << (total - 1));
        for (int before = 0; before < total; before++) {
            if (starts[before] == starts[before + 1]) continue;
            for (int place = code->first[total - before]; place < code->first[total - before + 1]; place++) {
                if (code->meanings[place] & OTHER && before) continue;
                listed = extend(code->table, starts[before], starts[before + 1], before, code->meanings[place],
                                patterns[place], listed, total < width);
            }
        }
    }
    return true;
}

typedef struct {
    const uint8_t *next;
    uint64_t bits;
    unsigned count; /* Only its low six bits count. */
} Reader;

/* Makes at least 56 bits ready to take. All 64 are then right, so a look-up need not wait for the next refill. */
INLINE void refill(Reader *reader) {
    reader->bits |= little_endian(reader->next) << (reader->count & 63);
    reader->next += ~reader->count >> 3 & 7;
    reader->count |= 56;
}

INLINE void drop(Reader *reader, Entry count) { reader->bits >>= count & TAKEN, reader->count -= (unsigned)count; }

INLINE unsigned take(Reader *reader, unsigned count) {
    unsigned value = (unsigned)reader->bits & ((1u << count) - 1);
    drop(reader, count);
    return value;
}

/* Goes on to a byte's start, and hands back the bytes that were read ahead. */
INLINE void align(Reader *reader) { *reader = (Reader){reader->next - (reader->count >> 3 & 7), 0, 0}; }

/* What the table lacks. */
NOINLINE Entry long_code(const Code *code, int width, uint64_t bits) {
    uint32_t all = reversed(bits & 0x7fff, LONGEST);
    for (int length = width + 1; length <= LONGEST; length++) {
        uint32_t short_by = code->ends[length] - (all >> (LONGEST - length));
        if (short_by - 1 < (uint32_t)(code->first[length + 1] - code->first[length]))
            return code->meanings[code->first[length + 1] - short_by];
    }
    return OTHER;
}

typedef struct {
    Code lengths, distances;
    bool is_fixed;
} Codes;

INLINE bool read_codes(Codes *codes, Reader *reader, const uint8_t *end, bool is_fixed) {
    static const uint8_t ORDER[19] = {16, 17, 18, 0, 8, 7, 9, 6, 10, 5, 11, 4, 12, 3, 13, 2, 14, 1, 15};
    uint8_t lengths[SYMBOLS + 32 + 138] = {0};
    unsigned symbols = SYMBOLS, distances = 32;
    if (is_fixed && codes->is_fixed) return true;
    if ((codes->is_fixed = is_fixed)) {
        for (unsigned i = 0; i < SYMBOLS + 32; i++)
            lengths[i] = i < 144 ? 8 : i < 256 ? 9 : i < 280 ? 7 : i < 288 ? 8 : 5;
    } else {
        symbols = 257 + take(reader, 5), distances = 1 + take(reader, 5);
        for (unsigned i = 0, count = 4 + take(reader, 4); i < count; i++)
            refill(reader), lengths[ORDER[i]] = (uint8_t)take(reader, 3);
        if (symbols > 286 || distances > 30 || !build(&codes->distances, HEADER_WIDTH, lengths, 19, header_meaning))
            return false;
        unsigned at = 0;
        while (at < symbols + distances && reader->next < end) {
            refill(reader);
            Entry entry = codes->distances.table[reader->bits & ((1 << HEADER_WIDTH) - 1)];
            unsigned symbol = (unsigned)(entry >> 48);
            if (entry & OTHER || (symbol == 16 && !at)) return false;
            drop(reader, entry);
            if (symbol < 16) {
                lengths[at++] = (uint8_t)symbol;
            } else {
                unsigned times = symbol == 18 ? 11 + take(reader, 7) : 3 + take(reader, symbol - 14);
                memset(lengths + at, symbol == 16 ? lengths[at - 1] : 0, times), at += times;
            }
        }
        if (at != symbols + distances) return false;
    }
    return build(&codes->lengths, WIDTH, lengths, symbols, length_meaning) &&
           build(&codes->distances, DISTANCE_WIDTH, lengths + symbols, distances, distance_meaning);
}

typedef uint8_t Bytes __attribute__((vector_size(32), aligned(1), may_alias));

/* A long repeat is written as the longest, since a loop's end would be mispredicted. */
INLINE void repeat(uint8_t *out, size_t distance, size_t length) {
    const uint8_t *from = out - distance, *end = out + length;
    if (UNLIKELY(distance < sizeof(Bytes) && distance < length)) {
        Bytes pattern = (Bytes){0} + *from;
        if (distance == 1) {
            UNROLLED for (size_t at = 0; at < LONGEST_REPEAT; at += sizeof(Bytes)) *(Bytes *)(out + at) = pattern;
            return;
        }
        for (; distance < sizeof(Bytes) / 2; out += distance, distance *= 2)
            *(Bytes *)out = pattern = *(const Bytes *)from;
        for (pattern = *(const Bytes *)from; out < end; out += distance) *(Bytes *)out = pattern;
        return;
    }
    Bytes bytes = *(const Bytes *)from;
    *(Bytes *)out = bytes;
    if (length <= sizeof(Bytes)) return;
    UNROLLED for (size_t at = sizeof(Bytes); at < LONGEST_REPEAT; at += sizeof(Bytes))
        *(Bytes *)(out + at) = bytes = *(const Bytes *)(from + at);
}

/* The extra bits that `entry` takes from `bits`, after the first `skipped`. */
INLINE size_t extra_bits(uint64_t bits, Entry entry, Entry skipped) {
    return (bits & (((uint64_t)1 << (entry & TAKEN)) - 1)) >> (skipped & 63);
}

INLINE Entry look_up(const Code *code, int width, uint64_t bits) { return code->table[bits & ((1u << width) - 1)]; }

INLINE uint8_t *put_literals(Reader *reader, Entry entry, uint8_t *out) {
    uint64_t word = __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__ ? __builtin_bswap64(entry >> 16) : entry >> 16;
    memcpy(out, &word, sizeof word);
    drop(reader, entry);
    return out + literals(entry);
}

/* The output may not pass `full`, and ends early once it has passed `enough`. */
typedef struct {
    uint8_t *start, *enough, *full;
} Room;

/* Returns the end of the block's output, or NULL. */
INLINE uint8_t *read_block(const Codes *codes, Reader *reader, const uint8_t *end, Room room, uint8_t *out) {
    refill(reader);
    Entry entry = look_up(&codes->lengths, WIDTH, reader->bits);
    while (reader->next < end && out <= room.enough) {
        uint64_t bits;
        UNROLLED for (int i = 0; i < 4; i++) {
            bits = reader->bits;
            out = put_literals(reader, entry, out);
            if (entry & FLAGS) break;
            if (i == 3) goto onward;
            entry = look_up(&codes->lengths, WIDTH, reader->bits);
        }
        if (UNLIKELY(entry & OTHER)) {
            refill(reader);
            if (!(entry & TAKEN)) {
                entry = long_code(&codes->lengths, WIDTH, bits = reader->bits);
                out = put_literals(reader, entry, out);
            }
            if (entry & OTHER) return entry >> 48 ? out : NULL;
            refill(reader);
            if (!(entry & VALUE)) goto onward;
        }
        Entry far = look_up(&codes->distances, DISTANCE_WIDTH, reader->bits);
        refill(reader);
        size_t length = (entry >> 48 & 511) + extra_bits(bits, entry, entry >> 60);
        if (UNLIKELY(far & OTHER) && (far = long_code(&codes->distances, DISTANCE_WIDTH, reader->bits)) & OTHER)
            return NULL;
        size_t distance = (far >> 48) + extra_bits(reader->bits, far, far >> 8);
        if (UNLIKELY(distance > (size_t)(out - room.start) || (ptrdiff_t)length > room.full - out)) return NULL;
        drop(reader, far);
        repeat(out, distance, length), out += length;
    onward:
        entry = look_up(&codes->lengths, WIDTH, reader->bits);
        refill(reader);
    }
    return reader->next < end ? out : NULL;
}

INLINE bool inflate_with(Codes *codes, const uint8_t *packed, size_t size, Room room, int portable) {
    if (size < 6 || (packed[0] & 0x8f) != 8 || packed[1] & 32 || (packed[0] << 8 | packed[1]) % 31) return false;
    Reader reader = {packed + 2, 0, 0};
    const uint8_t *end = packed + size + 8; /* The reader is up to 7 bytes ahead. */
    uint8_t *out = room.start;
    uint32_t sum = 1;
    for (unsigned is_last = 0; !is_last;) {
        if (reader.next >= end) return false;
        refill(&reader);
        is_last = take(&reader, 1);
        unsigned kind = take(&reader, 2);
        uint8_t *block = out;
        if (kind == 0) {
            align(&reader);
            const uint8_t *at = reader.next;
            int count = at[0] | at[1] << 8;
            if ((count ^ (at[2] | at[3] << 8)) != 0xffff || count > room.full - out || count + 4 > end - at)
                return false;
            memcpy(out, at + 4, (size_t)count), out += count, reader.next += 4 + count;
        } else if (kind == 3 || !read_codes(codes, &reader, end, kind == 1) ||
                   !(out = read_block(codes, &reader, end, room, out))) {
            return false;
        }
        if (out > room.enough) return out <= room.full && reader.next <= packed + size;
        if (room.enough == room.full) sum = adler_32(sum, block, (size_t)(out - block), portable);
    }
    align(&reader);
    return out == room.full && reader.next + 4 <= packed + size && big_endian(reader.next) == sum;
}

WITH_AVX2 static bool vector_inflate(Codes *codes, const uint8_t *packed, size_t size, Room room) {
    return inflate_with(codes, packed, size, room, 0);
}

Status inflate_zlib(const uint8_t *packed, size_t size, uint8_t *out, size_t length, size_t wanted, int portable) {
    Codes *codes = malloc(sizeof *codes);
    if (!codes) return NO_MEMORY;
    codes->is_fixed = false;
    Room room = {out, out + wanted, out + length};
    bool is_done =
        uses_avx2(portable) ? vector_inflate(codes, packed, size, room) : inflate_with(codes, packed, size, room, 1);
    free(codes);
    return is_done ? DONE : IRREGULAR;
}

Status vg_inflate_rows(const uint8_t *packed, const int64_t *sizes, int64_t count, uint8_t *rows, int64_t length,
                       int portable) {
    Status status = DONE;
    for (int64_t i = 0; i < count && status == DONE; packed += sizes[i++], rows += length)
        status = inflate_zlib(packed, (size_t)sizes[i], rows, (size_t)length, (size_t)length, portable);
    return status;
}

/* Entropy decoding. Each form includes this file, after defining KERNEL as its functions' attributes.
 *
 * Each look-up waits for the one before, so one reader leaves most of a processor idle. Several readers therefore take
 * different parts of the scan, in one loop that does not branch at the ends of blocks, and leave trails of tokens.
 * All but the first start at a guess and read nonsense, but Huffman codes soon fall into step. From where a trail has
 * the right token at the right position, the rest of it is right. Where none has, one reader bridges the gap.
 *
 * Skimming and decoding use the same tokens, so a file is regular for every crop or for none.
 */
#include <string.h>

#include "jpeg.h"

/* At least the top 57 bits are valid. */
KERNEL INLINE uint64_t bits_at(const uint8_t *data, size_t position) {
    uint64_t word;
    memcpy(&word, data + position / 8, sizeof word);
#if __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
    word = __builtin_bswap64(word);
#endif
    return word << position % 8;
}

/* Reads any one token into a trail. What is no symbol ends the restart interval, and leads past its fence. */
KERNEL NOINLINE uint32_t read_token(const Scan *scan, size_t position, size_t node, Trail *trail, size_t at) {
    const Machine *machine = &scan->machine;
    const uint32_t *table = machine->table_after[node];
    uint32_t bits = (uint32_t)(bits_at(scan->data, position) >> 32), base = machine->base_after[node];
    uint32_t token = base + table[bits >> (32 - INDEX_BITS)];
    /* The code may be long, or the second symbol may belong to the next block. */
    if (token & OVERRUN) token = base + search_code(&machine->codes[(table - machine->tables) >> INDEX_BITS], bits);
    if (token & OVERRUN) {
        size_t byte = (position + 7) / 8;
        for (int i = 0; i < FENCE && scan->data[byte] == 0xFF; i++) byte++;
        token = (base >> NODE_AT == BETWEEN_UNITS ? STOP : BREAK) | (uint32_t)(8 * (byte + 1) - position);
    }
    trail->bits[at] = bits;
    return trail->tokens[at] = token;
}

KERNEL INLINE size_t node_after(uint32_t token) { return token & OVERRUN ? BETWEEN_UNITS : token >> NODE_AT; }

/* Takes each reader BURST tokens further. The lowest set bit of its `bits` tells how far they have been shifted. */
KERNEL INLINE void read_burst(Scan *scan, size_t number, size_t positions[READERS], size_t nodes[READERS]) {
    uint64_t bits[READERS];
    UNROLLED for (int r = 0; r < READERS; r++) {
        size_t position = positions[r];
        scan->trails[r].positions[number] = (uint32_t)position;
        bits[r] = bits_at(scan->data, position) | 1;
    }
    UNROLLED for (size_t i = 0; i < BURST; i++) {
        UNROLLED for (int r = 0; r < READERS; r++) {
            size_t at = BURST * number + i;
            uint32_t top = scan->trails[r].bits[at] = (uint32_t)(bits[r] >> 32);
            uint32_t entry = scan->machine.table_after[nodes[r]][top >> (32 - INDEX_BITS)];
            uint32_t token = entry + scan->machine.base_after[nodes[r]];
            if (UNLIKELY(token & OVERRUN)) {
                size_t position = positions[r] + (size_t)__builtin_ctzll(bits[r]);
                token = read_token(scan, position, nodes[r], &scan->trails[r], at);
                positions[r] = position += token & LENGTH_MASK, nodes[r] = node_after(token);
                bits[r] = bits_at(scan->data, position) | 1;
            } else {
                scan->trails[r].tokens[at] = token;
                bits[r] <<= token & LENGTH_MASK, nodes[r] = token >> NODE_AT;
            }
        }
    }
    UNROLLED for (int r = 0; r < READERS; r++) positions[r] += (size_t)__builtin_ctzll(bits[r]);
}

/* Fills the trails from `first` on. Each reader has an equal share, and reads on a little into the next one's. */
KERNEL NOINLINE void read_ahead(Scan *scan, Reader first) {
    enum { OVERLAP = 512, MOST_BURSTS = MOST_TOKENS / BURST };
    size_t left = (scan->size - first.position) / READERS, share = left / (left / scan->longest_share + 1);
    size_t positions[READERS];
    size_t nodes[READERS], bursts = 0, least = 0;
    UNROLLED for (size_t r = 0; r < READERS; r++)
        positions[r] = first.position + r * share, nodes[r] = r ? BETWEEN_UNITS : first.node;
    while (bursts < MOST_BURSTS && least < share + OVERLAP) {
        do read_burst(scan, bursts, positions, nodes);
        while (++bursts % BURSTS_A_CHECK);
        least = UINT32_MAX;
        UNROLLED for (int r = 0; r < READERS; r++) {
            size_t read = positions[r] - scan->trails[r].positions[0];
            if (positions[r] >= scan->size) positions[r] = scan->size, read = UINT32_MAX;
            least = read < least ? read : least;
        }
    }
    UNROLLED for (int r = 0; r < READERS; r++)
        scan->trails[r].reader = (Reader){positions[r], nodes[r]}, scan->trails[r].count = (int)bursts * BURST;
    scan->longest_share = least / bursts * (MOST_BURSTS * 3 / 4);
    scan->trail = &scan->trails[0], scan->at = 0, scan->ahead = 1, scan->ahead_burst = 0;
}

/* Moves on from the end of a trail: to the next one if it is in step, or else to a bridge towards it. */
KERNEL NOINLINE void next_trail(Scan *scan) {
    Reader reader = scan->trail->reader;
    Trail *bridge = &scan->bridge;
    int count = 0;
    while (reader.position < scan->size && count < MOST_TOKENS) {
        if (scan->ahead == READERS) {
            if (count) break;
            read_ahead(scan, reader);
            return;
        }
        const Trail *ahead = &scan->trails[scan->ahead];
        int burst = scan->ahead_burst, bursts = ahead->count / BURST;
        while (burst < bursts && ahead->positions[burst] < reader.position) burst++;
        if ((scan->ahead_burst = burst) == bursts) {
            scan->ahead++, scan->ahead_burst = 0;
            continue;
        }
        if (count % BURST == 0) bridge->positions[count / BURST] = (uint32_t)reader.position;
        uint32_t token = read_token(scan, reader.position, reader.node, bridge, (size_t)count);
        if (ahead->positions[burst] == reader.position && ahead->tokens[BURST * burst] == token) {
            if (count) break;
            scan->trail = ahead, scan->at = BURST * burst, scan->ahead++, scan->ahead_burst = 0;
            return;
        }
        reader = (Reader){reader.position + (token & LENGTH_MASK), node_after(token)}, count++;
    }
    if (!count) bridge->tokens[0] = BREAK, bridge->positions[0] = scan->size, count = 1; /* The data is used up. */
    bridge->reader = reader, bridge->count = count;
    scan->trail = bridge, scan->at = 0;
}

KERNEL INLINE bool starts_unit(uint32_t token) { return !(token >> NODE_AT); }

/* How many of `count` tokens belong to the next `units` units of this interval. Takes those begun off `units`. */
KERNEL INLINE int span_of(const uint32_t *tokens, int count, int *units) {
    enum { AT_ONCE = 32 };
    int at = 0, left = *units;
    for (; at + AT_ONCE <= count; at += AT_ONCE) {
        int starts = 0;
        uint32_t any = 0;
#pragma GCC unroll 1
        for (int i = 0; i < AT_ONCE; i++) starts += starts_unit(tokens[at + i]), any |= tokens[at + i];
        if (any & OVERRUN || starts > left) break;
        left -= starts;
    }
    for (; at < count && !(tokens[at] & OVERRUN) && starts_unit(tokens[at]) <= left; at++)
        left -= starts_unit(tokens[at]);
    *units = left;
    return at;
}

/* The coefficient of a token's last symbol. Extra bits that start with 0 stand for a negative number. */
KERNEL INLINE uint32_t last_of(uint32_t token, uint32_t bits) {
    uint32_t extra = token >> EXTRA_AT & 15, top = bits << ((token & LENGTH_MASK) - extra);
    uint32_t sign = (uint32_t)((int32_t)~top >> 31);
    return (((top ^ sign) >> 1 >> (31 - extra)) ^ sign) - sign;
}

KERNEL INLINE void add_dc(Scan *scan, const uint32_t *tokens, const uint32_t *bits, int count) {
    uint32_t all = 0, blue = 0, red = 0, blue_node = (uint32_t)scan->luma_blocks * BLOCK_NODES;
    for (int i = 0; i < count; i++) {
        uint32_t value = last_of(tokens[i], bits[i]), node = tokens[i] >> NODE_AT;
        all += value & -(uint32_t)(node % BLOCK_NODES == 0);
        blue += value & -(uint32_t)(node == blue_node);
        red += value & -(uint32_t)(node == blue_node + BLOCK_NODES);
    }
    scan->dc[0] += all - blue - red, scan->dc[1] += blue, scan->dc[2] += red;
}

/* Each form defines this. It stores the coefficients of 1 to STORED_AT_ONCE tokens. `block` is the offset in `out` of
 * the block that was begun last, and its new value is returned. An end code stores the first of its zeros. */
enum { STORED_AT_ONCE = 256 };
KERNEL INLINE ptrdiff_t store_tokens(const uint32_t *tokens, const uint32_t *bits, int count, int16_t *out,
                                     ptrdiff_t block);

KERNEL INLINE bool read_units(Scan *scan, int units, bool adds_dc, int16_t *out) {
    for (ptrdiff_t block = -64;; next_trail(scan)) {
        const uint32_t *tokens = scan->trail->tokens + scan->at, *bits = scan->trail->bits + scan->at;
        int count = span_of(tokens, scan->trail->count - scan->at, &units);
        if (adds_dc) add_dc(scan, tokens, bits, count);
        for (int i = 0; out && i < count; i += STORED_AT_ONCE)
            block = store_tokens(tokens + i, bits + i, min(count - i, STORED_AT_ONCE), out, block);
        scan->at += count;
        if (scan->at < scan->trail->count) return !units && tokens[count] >> NODE_AT != BREAK >> NODE_AT;
    }
}

KERNEL static bool skim(Scan *scan, int count, bool adds_dc) { return read_units(scan, count, adds_dc, NULL); }

KERNEL static bool decode(Scan *scan, int count, int16_t *out) {
    if (!read_units(scan, count, false, out)) return false;
    uint32_t luma = scan->dc[0], blue = scan->dc[1], red = scan->dc[2];
    for (int unit = 0; unit < count; unit++) {
        for (int i = 0; i < scan->luma_blocks; i++, out += 64) *out = (int16_t)(luma += (uint16_t)*out);
        if (scan->blocks == 1) continue;
        out[0] = (int16_t)(blue += (uint16_t)out[0]), out[64] = (int16_t)(red += (uint16_t)out[64]);
        out += 128;
    }
    scan->dc[0] = luma, scan->dc[1] = blue, scan->dc[2] = red;
    return true;
}

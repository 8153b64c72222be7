/* What the parts of the JPEG decoder share. A unit is what the standard calls a minimum coded unit. */
#ifndef VIEWGRAIN_JPEG_H
#define VIEWGRAIN_JPEG_H

#include "form.h"

enum { MOST_BLOCKS = 6, LONGEST_CODE = 16 };

/* A Huffman table as the file has it: the number of codes of each length, and then their symbols. */
typedef const uint8_t *StoredCode;

typedef struct {
    int across, down; /* Blocks in a unit. */
    StoredCode dc, ac;
    BlockPair quantisation;
} Component;

typedef struct {
    int width, height, components;
    Component component[3];
    int restart_interval; /* In units; 0 for none. */
    const uint8_t *scan;
} Header;

/* Returns false unless the file is one sequential scan of 8-bit grey, or of YCbCr at 4:4:4, 4:2:2 or 4:2:0. */
bool read_header(const uint8_t *data, size_t size, Header *header);

/* A token tells what one look-up read: a DC symbol, or one or two AC symbols. From the lowest bit up it holds:
 *
 *   length  the number of its bits
 *   gap     how many nodes before the token's own the first of two symbols ends; 0 for a lone symbol
 *   extra   the number of extra bits of the last symbol, which give its coefficient
 *   first   the signed coefficient of the first of two symbols
 *   node    where in the unit it ends: BLOCK_NODES times the block, plus the number of the last coefficient that it
 *           covers, plus END_CODE after one
 *
 * A table's entry is a token whose node is yet to be added to the one before.
 */
enum { LENGTH_MASK = 63, GAP_AT = 6, EXTRA_AT = 10, FIRST_AT = 14, NODE_AT = 21, NODES = 1 << (32 - NODE_AT) };

enum {
    BLOCK_NODES = 256,
    END_CODE = 129,
    BETWEEN_UNITS = NODES - 1, /* The node that a reader starts from. */
    OVERRUN = 64 << NODE_AT,   /* This bit is set in a token that ends past the last coefficient. */
    UNKNOWN = 65 << NODE_AT,   /* The entry for a long or invalid code. It overruns from any node. */
    /* The tokens where no symbol could be read, without their length: between two units, and inside one. */
    STOP = OVERRUN,
    BREAK = UNKNOWN,
    /* One load of 57 bits serves a burst of look-ups, so the tables leave out longer tokens. */
    BURST = 3,
    LONGEST_ENTRY = 57 / BURST,
    /* Larger tables save fewer look-ups than they cost to build and to cache. */
    INDEX_BITS = 11,
};

typedef struct {
    bool is_dc;
    /* A code is longer than n bits if the next 16 are at least limit[n]. Else it is symbols[code + shift[n]]. */
    uint32_t limit[LONGEST_CODE + 1];
    int32_t shift[LONGEST_CODE + 1];
    const uint8_t *symbols;
} Code;

/* The state machine that reads a file's units. */
typedef struct {
    /* After each node: the table for the next look-up, and the node that its entry is added to. */
    const uint32_t *table_after[NODES];
    uint32_t base_after[NODES];
    uint32_t tables[6 << INDEX_BITS]; /* For each component, DC and then AC. So are the codes. */
    Code codes[6];
} Machine;

/* Whether one machine reads both files. */
bool have_same_codes(const Header *one, const Header *other);

/* False if a Huffman table is invalid. */
bool build_machine(const Header *header, Machine *machine);

/* The entry for the lone symbol at the top of `bits`. It is UNKNOWN only if that is invalid. */
uint32_t search_code(const Code *code, uint32_t bits);

/* The fuzzer's build has short trails, so that its small files fill them. */
#ifndef CHECKS_A_TRAIL
#define CHECKS_A_TRAIL 170
#endif

enum {
    READERS = 5,        /* With more, they no longer fit the registers of x86-64. */
    BURSTS_A_CHECK = 8, /* Of whether they have reached their ends. */
    MOST_TOKENS = CHECKS_A_TRAIL * BURSTS_A_CHECK * BURST,
    /* Each restart interval is followed by FENCE bytes of ones, which no code gets through, and a zero byte. */
    FENCE = 6,
    OVERRUN_BYTES = 8 * (BURSTS_A_CHECK * BURST + 2),
};

typedef struct {
    size_t position, node; /* The position is in bits. */
} Reader;

/* What one reader has read: tokens, the bits from the start of each on, and the position of each burst. */
typedef struct {
    uint32_t tokens[MOST_TOKENS + LANES / 4], bits[MOST_TOKENS + LANES / 4], positions[MOST_TOKENS / BURST];
    int count;
    Reader reader; /* After the last token. */
} Trail;

INLINE size_t position_of(const Trail *trail, int at) {
    size_t position = trail->positions[at / BURST];
    for (int i = at - at % BURST; i < at; i++) position += trail->tokens[i] & LENGTH_MASK;
    return position;
}

struct Scan {
    /* Restart intervals without their stuffed zeros. They have `size` bits, and then OVERRUN_BYTES are readable. */
    const uint8_t *data;
    uint32_t size;
    int blocks, luma_blocks; /* In a unit. */
    uint32_t dc[3];

    /* The next token is number `at` of `trail`. */
    const Trail *trail;
    int at;
    int ahead, ahead_burst; /* The first trail that may yet be joined, and its first burst that may. */
    size_t longest_share;   /* About how many bits a trail has room for. */
    Machine machine;
    Trail bridge, trails[READERS];
};

/* For each coefficient in coded order, 8 times its row plus its column. */
extern const uint8_t ZIGZAG[64];

#endif

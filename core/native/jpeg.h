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

/* A table entry tells what the next bits do, in a form that one subtraction applies (see scan.h):
 *
 *   bits 0 to 5    how many bits to drop: the codes, and the extra bits after them
 *   bits 6 to 13   how many coefficients to advance by
 *   bit 14         the block ends
 *   bit 15         the table cannot tell, because the code is long or invalid
 *   bits 16 to 31  in `one` only: what turns the dropped bits into the coefficient, when added modulo 2^16
 */
enum {
    COUNT_BITS = 6,
    ENDS_BLOCK = 1 << 14,
    UNKNOWN = 1 << 15,
    /* The bits of each table's index. Larger tables save fewer look-ups than they cost to build and to cache. */
    ONE_BITS = 10,
    MANY_BITS = 12,
};

/* The next two AC symbols. A lone symbol is stored as the second. The first is then a zero, which is written to a
 * position that has no coefficient yet. */
typedef struct {
    uint16_t effect; /* The low half of an entry, for both. */
    uint16_t bias;   /* The high half, for the second. */
    int16_t first;   /* The first coefficient. */
    int8_t gap;      /* How many positions `first` lies before the last one that the entry advances over. */
    uint8_t shift;   /* 64 minus the number of bits to drop. */
} Two;

typedef struct {
    bool is_dc;
    /* A code is longer than n bits if the next 16 are at least limit[n]. Else it is symbols[code + shift[n]]. */
    uint32_t limit[LONGEST_CODE + 1];
    int32_t shift[LONGEST_CODE + 1];
    const uint8_t *symbols;
    uint32_t one[1 << ONE_BITS];   /* The next symbol. */
    Two two[1 << ONE_BITS];        /* For AC. */
    uint16_t many[1 << MANY_BITS]; /* For AC: all the next symbols whose codes lie within the index. */
} Code;

/* False if the table is invalid. */
bool build_code(StoredCode stored, bool is_dc, Code *code);

/* The entry of `one` for any code at the top of `bits`. It is UNKNOWN only if that is invalid. */
uint32_t search_code(const Code *code, uint64_t bits);

/* A unit has at most 64 symbols a block, of at most 27 bits, and the reader looks 16 bytes ahead. */
enum { OVERRUN_BYTES = MOST_BLOCKS * 64 * 27 / 8 + 32 };

typedef struct {
    const Code *dc, *ac;
    int component;
    /* The block is number unit * across + column of this row of pairs. */
    BlockPair *row;
    int across, column;
} Block;

struct Scan {
    /* The current restart interval, without its stuffed zeros. OVERRUN_BYTES past `end` are readable. */
    const uint8_t *next, *end;
    /* The bit buffer. Its top `count` bits are valid, and precede `next` in the stream. */
    uint64_t bits;
    int count;
    uint32_t dc[3];
    int blocks;
    Block block[MOST_BLOCKS];
};

/* For each coefficient in coded order, 8 times its row plus its column. */
extern const uint8_t ZIGZAG[64];

#endif

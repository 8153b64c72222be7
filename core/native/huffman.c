/* The state machine for a file's Huffman codes. jpeg.h describes its tables. */
#include <string.h>

#include "jpeg.h"

/* Larger coefficients cannot come from 8-bit samples. Declining them bounds the length of a token. */
enum { WIDEST_DC = 11, WIDEST_AC = 10, SIXTEEN_ZEROS = 0xF0 };

static uint32_t entry_of(bool is_dc, int symbol, int length) {
    int extra = symbol & 15, nodes = is_dc ? 1 : extra || symbol == SIXTEEN_ZEROS ? symbol / 16 + 1 : END_CODE;
    if (extra > (is_dc ? WIDEST_DC : WIDEST_AC)) return UNKNOWN;
    return (uint32_t)(nodes << NODE_AT | extra << EXTRA_AT | (length + extra));
}

uint32_t search_code(const Code *code, uint32_t bits) {
    uint32_t top = bits >> (32 - LONGEST_CODE);
    if (top >= code->limit[LONGEST_CODE]) return UNKNOWN;
    int length = 1;
    for (int shorter = 0; shorter < LONGEST_CODE; shorter++) length += top >= code->limit[shorter + 1];
    int32_t word = (int32_t)(top >> (LONGEST_CODE - length));
    return entry_of(code->is_dc, code->symbols[word + code->shift[length]], length);
}

/* The table of lone symbols for an index of `index_bits`. */
static void build_lone(StoredCode stored, bool is_dc, int index_bits, uint32_t *table) {
    uint32_t *entry = table;
    const uint8_t *symbol = stored + LONGEST_CODE;
    for (int length = 1; length <= index_bits; length++) {
        for (int i = 0; i < stored[length - 1]; i++) {
            uint32_t value = entry_of(is_dc, *symbol++, length);
            if ((value & LENGTH_MASK) > LONGEST_ENTRY) value = UNKNOWN;
            for (int copies = 1 << (index_bits - length); copies; copies--) *entry++ = value;
        }
    }
    while (entry < table + (1 << index_bits)) *entry++ = UNKNOWN;
}

/* Adds a second symbol to the entries whose index holds its code. */
static void add_seconds(StoredCode stored, uint32_t *restrict table) {
    /* For each number n of bits left, from index 2^n on: what the symbol in them adds to an entry. */
    uint32_t seconds[1 << INDEX_BITS], is_built = 0;
    for (int index = 0, span; index < 1 << INDEX_BITS; index += span) {
        uint32_t first = table[index];
        int left = INDEX_BITS - (int)(first & LENGTH_MASK), extra = first >> EXTRA_AT & 15;
        span = 1;
        if (left < 1 || first >= UNKNOWN || extra > 6) continue;
        span = 1 << left;
        uint32_t *second = seconds + span;
        if (!(is_built & (uint32_t)span)) {
            build_lone(stored, false, left, second);
            for (int i = 0; i < span; i++) {
                uint32_t nodes = second[i] >> NODE_AT, gap = nodes == END_CODE ? 1 : nodes;
                bool fits = gap < 16 && INDEX_BITS - left + (int)(second[i] & LENGTH_MASK) <= LONGEST_ENTRY;
                second[i] = fits ? second[i] | gap << GAP_AT : 0;
            }
            is_built |= (uint32_t)span;
        }
        int value = index >> left & ((1 << extra) - 1);
        if (2 * value < 1 << extra) value -= (1 << extra) - 1;
        uint32_t paired = (first & ~(15u << EXTRA_AT)) | ((uint32_t)value & 127) << FIRST_AT;
        for (int i = 0; i < span; i++) table[index + i] = second[i] ? paired + second[i] : first;
    }
}

static bool build_code(StoredCode stored, bool is_dc, Code *code, uint32_t *table) {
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
    build_lone(stored, is_dc, INDEX_BITS, table);
    if (!is_dc) add_seconds(stored, table);
    return symbols;
}

INLINE void lead(Machine *machine, uint32_t node, const uint32_t *table, uint32_t base) {
    machine->table_after[node] = table, machine->base_after[node] = base << NODE_AT;
}

/* Leads from the ends of the block whose first node is `start`, to the DC symbol of the one at `next`. */
static void end_block(Machine *machine, uint32_t start, const uint32_t *table, uint32_t next) {
    lead(machine, start + 63, table, next - 1);
    for (uint32_t k = 0; k < 63; k++) lead(machine, start + k + END_CODE, table, next - 1);
}

static bool is_same_code(StoredCode one, StoredCode other) {
    size_t symbols = 0;
    for (int length = 0; length < LONGEST_CODE; length++) symbols += one[length];
    return !memcmp(one, other, LONGEST_CODE) && !memcmp(one + LONGEST_CODE, other + LONGEST_CODE, symbols);
}

bool have_same_codes(const Header *one, const Header *other) {
    bool is_same = one->components == other->components;
    for (int c = 0; c < one->components && is_same; c++) {
        const Component *a = &one->component[c], *b = &other->component[c];
        is_same =
            a->across == b->across && a->down == b->down && is_same_code(a->dc, b->dc) && is_same_code(a->ac, b->ac);
    }
    return is_same;
}

bool build_machine(const Header *header, Machine *machine) {
    uint32_t *tables[2] = {0}, start = 0;
    for (int c = 0; c < header->components; c++) {
        const Component *component = &header->component[c];
        for (int is_ac = 0; is_ac < 2; is_ac++) {
            if (c && (is_ac ? component->ac == component[-1].ac : component->dc == component[-1].dc)) continue;
            Code *code = &machine->codes[2 * c + is_ac];
            tables[is_ac] = machine->tables + ((2 * c + is_ac) << INDEX_BITS);
            if (!build_code(is_ac ? component->ac : component->dc, !is_ac, code, tables[is_ac])) return false;
        }
        for (int i = 0; i < component->across * component->down; i++, start += BLOCK_NODES) {
            if (start) end_block(machine, start - BLOCK_NODES, tables[0], start);
            for (uint32_t node = start; node < start + 63; node++) lead(machine, node, tables[1], node);
        }
    }
    end_block(machine, start - BLOCK_NODES, machine->tables, 0);
    lead(machine, BETWEEN_UNITS, machine->tables, BETWEEN_UNITS);
    return true;
}

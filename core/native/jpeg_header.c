/* Parses the segments before a JPEG's scan. It declines any file that libjpeg might read differently. */
#include <string.h>

#include "jpeg.h"

enum {
    BASELINE = 0xC0,
    EXTENDED = 0xC1,
    HUFFMAN_TABLES = 0xC4,
    START_OF_SCAN = 0xDA,
    QUANTISATION_TABLES = 0xDB,
    RESTART_INTERVAL = 0xDD,
    JFIF = 0xE0,
    ADOBE = 0xEE,
    LAST_APPLICATION = 0xEF,
    COMMENT = 0xFE,
    SLOTS = 4,
    LONGEST_SIDE = 65500,
    ADOBE_YCBCR = 1,
};

const uint8_t ZIGZAG[64] = {0,  1,  8,  16, 9,  2,  3,  10, 17, 24, 32, 25, 18, 11, 4,  5,  12, 19, 26, 33, 40, 48,
                            41, 34, 27, 20, 13, 6,  7,  14, 21, 28, 35, 42, 49, 56, 57, 50, 43, 36, 29, 22, 15, 23,
                            30, 37, 44, 51, 58, 59, 52, 45, 38, 31, 39, 46, 53, 60, 61, 54, 47, 55, 62, 63};

/* Where the segments lie. Each has been checked against the size of the file. */
typedef struct {
    const uint8_t *frame, *quantisation[SLOTS];
    StoredCode codes[2][SLOTS];
    bool has_jfif;
    int adobe_transform; /* -1 for none. */
} Segments;

static int word(const uint8_t *at) { return at[0] << 8 | at[1]; }

static bool note_codes(Segments *segments, const uint8_t *at, int length) {
    while (length > LONGEST_CODE) {
        int kind = at[0] >> 4, slot = at[0] & 15, symbols = 0;
        for (int bits = 1; bits <= LONGEST_CODE; bits++) symbols += at[bits];
        int size = 1 + LONGEST_CODE + symbols;
        if (kind > 1 || slot >= SLOTS || symbols > 256 || size > length) return false;
        segments->codes[kind][slot] = at + 1;
        at += size, length -= size;
    }
    return length == 0;
}

static bool note_quantisation(Segments *segments, const uint8_t *at, int length) {
    while (length > 0) {
        int is_wide = at[0] >> 4, slot = at[0] & 15, size = 1 + 64 * (1 + is_wide);
        if (is_wide > 1 || slot >= SLOTS || size > length) return false;
        segments->quantisation[slot] = at;
        at += size, length -= size;
    }
    return true;
}

static void unpack_quantisation(const uint8_t *stored, BlockPair *pair) {
    for (int k = 0; k < 64; k++) {
        int16_t *row = pair->rows[ZIGZAG[k] / 8] + ZIGZAG[k] % 8;
        row[0] = row[8] = (int16_t)(stored[0] >> 4 ? word(stored + 1 + 2 * k) : stored[1 + k]);
    }
}

/* Guesses the colour space as libjpeg does, since the format does not record it. */
static bool is_ycbcr(const Segments *segments) {
    int first = segments->frame[6], second = segments->frame[9], third = segments->frame[12];
    if (first == second || second == third || first == third) return false;
    if (segments->has_jfif) return true;
    if (segments->adobe_transform >= 0) return segments->adobe_transform == ADOBE_YCBCR;
    return !(first == 'R' && second == 'G' && third == 'B');
}

static bool has_usual_sampling(const Header *header, int c) {
    int across = header->component[c].across, down = header->component[c].down;
    if (header->components == 1) return 1 <= across && across <= 4 && 1 <= down && down <= 4;
    return 1 <= down && down <= across && across <= (c ? 1 : 2);
}

static bool read_frame_and_scan(const Segments *segments, const uint8_t *scan, int length, Header *header) {
    const uint8_t *frame = segments->frame;
    if (!frame) return false;
    int components = header->components = frame[5];
    header->height = word(frame + 1), header->width = word(frame + 3);
    if (frame[0] != 8 || !min(header->height, header->width) || max(header->height, header->width) > LONGEST_SIDE)
        return false;
    if (components != 1 && !(components == 3 && is_ycbcr(segments))) return false;
    /* All the components, and all the coefficients at full precision. */
    if (length != 4 + 2 * components || scan[0] != components || memcmp(scan + length - 3, "\0\77\0", 3)) return false;

    for (int c = 0; c < components; c++) {
        const uint8_t *declared = frame + 6 + 3 * c, *scanned = scan + 1 + 2 * c;
        int table = declared[2], dc = scanned[1] >> 4, ac = scanned[1] & 15;
        if (scanned[0] != declared[0] || max(table, max(dc, ac)) >= SLOTS) return false;
        Component *component = &header->component[c];
        component->across = declared[1] >> 4, component->down = declared[1] & 15;
        component->dc = segments->codes[0][dc], component->ac = segments->codes[1][ac];
        if (!component->dc || !component->ac || !segments->quantisation[table]) return false;
        if (!has_usual_sampling(header, c)) return false;
        if (components == 1) component->across = component->down = 1; /* A lone component is not interleaved. */
        unpack_quantisation(segments->quantisation[table], &component->quantisation);
    }
    header->scan = scan + length;
    return true;
}

bool read_header(const uint8_t *data, size_t size, Header *header) {
    if (size < 2 || word(data) != 0xFFD8) return false;
    Segments segments = {.adobe_transform = -1};
    header->restart_interval = 0;
    for (size_t at = 2; size - at >= 4 && data[at] == 0xFF;) {
        int marker = data[at + 1], length = word(data + at + 2) - 2;
        if (length < 0 || (size_t)length > size - at - 4) return false;
        const uint8_t *body = data + at + 4;
        at += 4 + (size_t)length;
        switch (marker) {
        case BASELINE:
        case EXTENDED:
            if (segments.frame || length < 6 || length != 6 + 3 * body[5]) return false;
            segments.frame = body;
            break;
        case HUFFMAN_TABLES:
            if (!note_codes(&segments, body, length)) return false;
            break;
        case QUANTISATION_TABLES:
            if (!note_quantisation(&segments, body, length)) return false;
            break;
        case RESTART_INTERVAL:
            if (length != 2) return false;
            header->restart_interval = word(body);
            break;
        case JFIF:
            segments.has_jfif |= length >= 14 && !memcmp(body, "JFIF", 5);
            break;
        case ADOBE:
            if (length >= 12 && !memcmp(body, "Adobe", 5)) segments.adobe_transform = body[11];
            break;
        case START_OF_SCAN:
            return read_frame_and_scan(&segments, body, length, header);
        default:
            if (marker != COMMENT && (marker < JFIF || marker > LAST_APPLICATION)) return false;
        }
    }
    return false;
}

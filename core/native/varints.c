/* Protobuf's packed integers: seven bits a byte, lowest first, with the top bit set in all but a number's last byte.
 *
 * Each number's place depends on the one before it, so there is one form, which works on words.
 */
#include "form.h"
#include "rasters.h"

int64_t vg_find_varints(const uint8_t *bytes, int64_t size, int64_t each, int64_t rows, int64_t *starts) {
    int64_t at = 0, ended = 0;
    for (int64_t row = 0; row <= rows; row++) {
        int64_t wanted = row < rows ? row * each : INT64_MAX;
        for (; at + 64 <= size && wanted - ended > 64; at += 64) {
            uint8_t ends = 0;
            for (int i = 0; i < 64; i++) ends = (uint8_t)(ends + (bytes[at + i] < 128));
            ended += ends;
        }
        for (; at < size && ended < wanted; at++) ended += bytes[at] < 128;
        if (row < rows) starts[row] = at;
    }
    return ended;
}

Status vg_read_varints(const uint8_t *bytes, int64_t size, int64_t count, uint16_t *out) {
    uint32_t all = 0;
    for (int64_t i = 0, at = 0; i < count; i++) {
        if (at >= size) return IRREGULAR;
        uint32_t first = bytes[at], second = at + 1 < size ? bytes[at + 1] : 128,
                 third = at + 2 < size ? bytes[at + 2] : 128;
        uint32_t has_second = first >> 7, has_third = has_second & second >> 7;
        uint32_t value = (first & 127) | ((second & 127) << 7 & -has_second) | (third << 14 & -has_third);
        out[i] = (uint16_t)value, all |= value;
        at += 1 + has_second + has_third;
    }
    return all >> 16 ? IRREGULAR : DONE;
}

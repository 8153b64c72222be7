/* Nearest-neighbour sampling, for values that must not be blended. The vector form is this code, compiled for AVX2.
 *
 * Each row is gathered, converted and then written out. Rows that show the same stored row are only written again.
 */
#include <math.h>
#include <stdlib.h>

#include "vector.h"

/* Rounding can put a position that should be an integer just below it. */
static const double EPSILON = 1e-7;
/* Renderers write this or more for the background. */
static const float FAR = 1e9f;

INLINE int pixel_at(double position, int length) {
    position += EPSILON;
    return position > 0 ? (position < length ? (int)position : length - 1) : 0;
}

INLINE void gather_as(const uint8_t *source, const ptrdiff_t *offsets, int count, size_t bytes, uint8_t *restrict out) {
    for (size_t x = 0; x < (size_t)count; x++) memcpy(out + x * bytes, source + offsets[x], bytes);
}

INLINE void scatter_as(const uint8_t *restrict row, ptrdiff_t step, int count, size_t bytes, uint8_t *restrict out,
                       ptrdiff_t stride) {
    for (ptrdiff_t x = 0; x < count; x++) memcpy(out + x * stride, row + x * step, bytes);
}

/* The usual sizes become constants, so that a copy is one instruction. */
#define WITH_SIZE(bytes, statement)              \
    switch (bytes) {                             \
    case 1: { enum { SIZE = 1 }; statement; break; } \
    case 2: { enum { SIZE = 2 }; statement; break; } \
    case 3: { enum { SIZE = 3 }; statement; break; } \
    case 4: { enum { SIZE = 4 }; statement; break; } \
    case 8: { enum { SIZE = 8 }; statement; break; } \
    default: { size_t SIZE = (bytes); statement; }   \
    }

INLINE void convert(const Sampling *self, const void *restrict row, float *restrict out) {
    const uint16_t *words = row;
    const float *floats = row, scale = self->factors[0], *m = self->factors;
    int count = self->width;
    if (self->values == DEPTH_UINT16) {
        for (int x = 0; x < count; x++) out[x] = (float)words[x] * scale;
    } else if (self->values == DEPTH_HALF) {
        for (int x = 0; x < count; x++) {
            uint32_t bits = words[x] < 0x7BFF ? (uint32_t)words[x] << 13 : 0; /* Positive, and below the largest. */
            float small;
            memcpy(&small, &bits, sizeof small);
            out[x] = small * 0x1p112f * scale;
        }
    } else if (self->values == DEPTH_FLOAT) {
        for (int x = 0; x < count; x++) {
            bool is_present = (floats[x] > 0) & (floats[x] < FAR) & (floats[x] != m[1]);
            out[x] = (is_present ? floats[x] : 0) * scale;
        }
    } else if (m[1] == 0 && m[2] == 0) { /* An unknown x then leaves y known. */
        for (int x = 0; x < 2 * count; x += 2) out[x] = floats[x] * m[0], out[x + 1] = floats[x + 1] * m[3];
    } else {
        for (int x = 0; x < 2 * count; x += 2) {
            out[x] = floats[x] * m[0] + floats[x + 1] * m[1];
            out[x + 1] = floats[x] * m[2] + floats[x + 1] * m[3];
        }
    }
}

INLINE void write_row(const Sampling *self, const uint8_t *row, int channels, size_t sample_bytes, uint8_t *out) {
    ptrdiff_t step = (ptrdiff_t)sample_bytes * channels, stride = self->x_stride;
    if (stride == step && (channels == 1 || self->channel_stride == (int64_t)sample_bytes)) {
        memcpy(out, row, (size_t)(step * self->width));
        return;
    }
    for (int c = 0; c < channels; c++, row += sample_bytes, out += self->channel_stride)
        WITH_SIZE(sample_bytes, scatter_as(row, step, self->width, SIZE, out, stride))
}

INLINE void gather_turned(const Source *source, const Samples *samples, const Sampling *self, int y, size_t bytes,
                          uint8_t *row) {
    double determinant = self->sx * self->sy - self->kx * self->ky, v = y + 0.5 - self->ty;
    for (int x = self->covered.left; x < self->covered.right; x++) {
        double u = x + 0.5 - self->tx;
        int column = pixel_at((self->sy * u - self->kx * v) / determinant, source->width);
        int line = pixel_at((self->sx * v - self->ky * u) / determinant, source->height);
        if (column < samples->box.left || column >= samples->box.right) continue;
        if (line < samples->box.top || line >= samples->box.bottom) continue;
        memcpy(row + (size_t)x * bytes, sample_at(samples, column, line), bytes);
    }
}

INLINE Status sample_rows(const Source *source, const Samples *samples, const Sampling *self) {
    size_t width = (size_t)self->width, bytes = (size_t)source->channels * (size_t)source->sample_bytes;
    ptrdiff_t *offsets = malloc(width * (sizeof *offsets + 2 * sizeof(float) + bytes));
    if (!offsets) return NO_MEMORY;
    float *converted = (float *)(offsets + width);
    uint8_t *row = (uint8_t *)(converted + 2 * width);

    bool is_turned = self->kx != 0 || self->ky != 0;
    int from = 0, count = 0; /* The columns that show the patch. */
    for (int x = self->covered.left; x < self->covered.right && !is_turned; x++) {
        int column = pixel_at((x + 0.5 - self->tx) / self->sx, source->width);
        if (column < samples->box.left || column >= samples->box.right) continue;
        if (!count) from = x;
        offsets[count++] = (column - samples->box.left) * samples->x_stride;
    }
    bool is_direct = self->values >= DEPTH_UINT16 && self->x_stride == sizeof(float) &&
                     ((uintptr_t)self->memory | (uintptr_t)self->y_stride) % sizeof(float) == 0;
    enum { EMPTY = -1, NONE = -2 };
    for (int y = 0, held = NONE; y < self->height; y++) {
        int line = y < self->covered.top || y >= self->covered.bottom ? EMPTY : y;
        if (line != EMPTY && !is_turned) {
            line = pixel_at((y + 0.5 - self->ty) / self->sy, source->height);
            line = line < samples->box.top || line >= samples->box.bottom ? EMPTY : line - samples->box.top;
        }
        if (line != held) {
            if (held == NONE || line == EMPTY || is_turned) memset(row, 0, width * bytes);
            if (line != EMPTY && is_turned) gather_turned(source, samples, self, y, bytes, row);
            if (line != EMPTY && count) {
                const uint8_t *stored = samples->memory + line * samples->y_stride;
                WITH_SIZE(bytes, gather_as(stored, offsets, count, SIZE, row + (size_t)from * bytes))
            }
            if (self->values != AS_STORED && !is_direct) convert(self, row, converted);
            held = line;
        }
        uint8_t *out = self->memory + y * self->y_stride;
        if (is_direct)
            convert(self, row, (void *)out);
        else if (self->values == AS_STORED)
            write_row(self, row, source->channels, (size_t)source->sample_bytes, out);
        else
            write_row(self, (uint8_t *)converted, source->channels, sizeof(float), out);
    }
    free(offsets);
    return DONE;
}

WITH_AVX2 static Status vector_sample(const Source *source, const Samples *samples, const Sampling *output) {
    return sample_rows(source, samples, output);
}

Status sample(const Source *source, const Samples *samples, const Sampling *output) {
    return uses_avx2(source->portable) ? vector_sample(source, samples, output) : sample_rows(source, samples, output);
}

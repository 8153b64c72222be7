/* The library's interface. Python packs these structures, so the two change together.
 *
 * Only the bytes of a JPEG are untrusted. The caller must pass valid pointers, strides and counts. No state is kept
 * between calls, so any number of threads may call at once.
 */
#ifndef VIEWGRAIN_KERNELS_H
#define VIEWGRAIN_KERNELS_H

#include <stddef.h>
#include <stdint.h>

#define EXPORTED __attribute__((visibility("default")))

typedef enum {
    DONE,
    IRREGULAR, /* The kernel does not support this JPEG. The outputs are untouched. */
    BLANKED,   /* The scan has a run of zero bytes that no encoder would write with these Huffman tables. */
    NO_MEMORY,
} Status;

/* The first four are Pillow's. POINT is bilinear without antialiasing, and takes all beyond the picture to be black. */
typedef enum { BILINEAR, BICUBIC, LANCZOS, BOX, POINT } Filter;

/* Output pixel i, for 0 <= i < count, is centred at start + (first + i + 0.5) * step in the picture, whose first
 * pixel's centre is at 0.5. `first` cuts a window out of a larger resize without changing its rounding. */
typedef struct {
    double start, step;
    int32_t first, count;
    int64_t mirrored; /* Writes the pixels in reverse order. */
} Axis;

/* Three channels. The strides are in bytes, and follow the picture's axes, so swapping them transposes. */
typedef struct {
    Axis x, y;
    uint8_t *memory;
    const float *levels; /* NULL writes bytes. Otherwise level v of channel c is the float levels[256 * c + v]. */
    int64_t x_stride, y_stride, channel_stride;
} Output;

typedef struct {
    uint32_t filter;
    int32_t portable; /* 0 uses the fastest form, 1 the portable one, and 2 the fastest without AVX-512. */
    int64_t count;
    Output outputs[];
} Job;

/* A part of a picture, with its channels interleaved. The rest of the picture is zeros. */
typedef struct {
    const uint8_t *memory;
    int64_t y_stride;
    int32_t left, top, right, bottom;
    int32_t width, height; /* Of the whole picture. */
    int32_t channels;      /* Grey, grey and alpha, RGB or RGBA. */
    int32_t background;    /* Red, green and blue from the lowest byte up; or -1, which ignores alpha. */
} Patch;

/* Resamples as Pillow does, to the last bit. */
EXPORTED Status vg_draw_patch(const Job *job, const Patch *patch);

/* The same for a JPEG as libjpeg-turbo decodes it, `factor` (1, 2, 4 or 8) times smaller than stored.
 *
 * The whole scan is checked, so the status does not depend on the outputs. With `trusted` it is read only as far as
 * they need, and damage may pass unseen, but is still safe.
 */
EXPORTED Status vg_draw_jpeg(const Job *job, const uint8_t *data, size_t size, int factor, int trusted);

/* Returns "avx512", "avx2" or "portable": the form, or implementation, of the inner loops that this processor runs. */
EXPORTED const char *vg_form(void);

#endif

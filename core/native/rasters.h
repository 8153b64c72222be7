/* The interface of the kernels for PNG, EXR, nearest-neighbour sampling, point maps and varints.
 *
 * Samples may be any bytes. The caller must pass valid pointers, strides and counts. With `portable`, a kernel uses
 * its portable form even where the processor has a faster one.
 */
#ifndef VIEWGRAIN_RASTERS_H
#define VIEWGRAIN_RASTERS_H

#include "kernels.h"

/* In pixels. `right` and `bottom` are exclusive. */
typedef struct {
    int32_t left, top, right, bottom;
} Region;

/* The kernels may read this many bytes past the end of inflated data. */
enum { SPARE_BYTES = 32 };

/* Undoes PNG's filters in place, as far as `region` needs, and gives 16-bit samples this processor's byte order.
 *
 * A line is its filter's number and then its pixels. `region` becomes the box around those of its pixels that are not
 * zero, which may be empty. The status is IRREGULAR if any of the lines names no filter.
 */
EXPORTED Status vg_unfilter(uint8_t *lines, int32_t height, int32_t width, int32_t pixel_bytes, int32_t sample_bytes,
                            Region *region, int portable);

/* One channel of an inflated ZIP scanline EXR. */
typedef struct {
    const uint8_t *inflated;
    const int64_t *offsets; /* Of each chunk of 16 lines. */
    uint8_t *plane;         /* Gets the channel's samples. */
    int32_t height, sample_bytes;
    int32_t line_bytes, start, length; /* A line of all channels, and this channel's part of it. All are even. */
    int32_t portable;
} ExrChannel;

/* Undoes the predictor and the split into even and odd bytes. `content` becomes the box around the nonzero samples. */
EXPORTED Status vg_exr_channel(const ExrChannel *channel, Region *content);

typedef enum {
    AS_STORED,
    VECTORS, /* Pairs of floats, which are multiplied by `factors` as by a 2 x 2 matrix. */
    /* These become floats times factors[0], with 0 for a depth that is missing. */
    DEPTH_UINT16,
    DEPTH_HALF,
    DEPTH_FLOAT, /* factors[1] is one more value that means missing. */
} Values;

typedef struct {
    uint8_t *memory;
    int64_t y_stride, x_stride, channel_stride;
} Strided;

typedef struct {
    Strided source, target;
    /* The source's (x, y) lies at (sx x + kx y + tx, ky x + sy y + ty) in the target. */
    double sx, kx, tx, ky, sy, ty;
    Region patch;   /* Where `source` lies in a picture that is otherwise zeros. */
    Region covered; /* The target's pixels that show the picture. The others become zeros. */
    int32_t picture_width, picture_height, width, height;
    int32_t channels, sample_bytes, values, portable;
    float factors[4];
} Sampling;

/* Gives each of the target's pixels the value under its centre. */
EXPORTED Status vg_sample(const Sampling *sampling);

/* The pixel (x, y) with depth d > 0 is the point (m[0] x + m[1] y + m[2]) d + m[3], for each row m of `matrix`. */
typedef struct {
    const float *depth;
    int32_t height, width;
    float matrix[3][4];
    float scale;
    int32_t portable;
} DepthMap;

/* Writes (height, width, 3) points times `scale`, and zeros where there is no depth. */
EXPORTED void vg_unproject(const DepthMap *map, float *points);

/* Writes each point's distance from the origin, or 0. `totals` gets the number of points, the sum and the largest. */
EXPORTED void vg_distances(const DepthMap *map, float *distances, double totals[3]);

/* Writes the offset of number 0, `each`, 2 `each` and so on, for `rows` of them. Returns how many numbers there are. */
EXPORTED int64_t vg_find_varints(const uint8_t *bytes, int64_t size, int64_t each, int64_t rows, int64_t *starts);

/* The status is IRREGULAR unless the bytes start with `count` numbers below 2^16. */
EXPORTED Status vg_read_varints(const uint8_t *bytes, int64_t size, int64_t count, uint16_t *out);

#endif

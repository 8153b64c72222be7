/* The interface of tasks, which decode and draw pictures, and of the smaller kernels.
 *
 * Files and samples may be any bytes. The caller must pass valid pointers, strides and counts. With `portable`, a
 * kernel uses its portable form even where the processor has a faster one.
 */
#ifndef VIEWGRAIN_RASTERS_H
#define VIEWGRAIN_RASTERS_H

#include "kernels.h"

/* In pixels. `right` and `bottom` are exclusive. */
typedef struct {
    int32_t left, top, right, bottom;
} Region;

/* The kernels may use this many bytes past the end of deflated or inflated data. */
enum { SPARE_BYTES = 320 };

typedef enum { SAMPLES, JPEG, PNG, EXR, ZSTD } Format;

/* A file's bytes or decoded samples, with what Python has read in the header. */
typedef struct {
    int64_t size;
    int32_t format, portable;
    int32_t height, width, channels, sample_bytes;
    Region region; /* Of a PNG, the part that is needed. SAMPLES and ZSTD hold just this part, and the rest is zeros. */
    union {
        struct { int64_t y_stride; } samples;
        struct { int64_t factor, trusted; } jpeg;
        /* One channel of a ZIP scanline file, which starts at byte `start` of a pixel's `pixel_bytes`. */
        struct { int64_t table, first_line, pixel_bytes, start; } exr;
        /* Where the frames lie, and the library's ZSTD_decompress. */
        struct { int64_t start, end; size_t (*decompress)(void *, size_t, const void *, size_t); } zstd;
    } details;
} Source;

/* The pixels in `box`. The others that were asked for are zeros. */
typedef struct {
    const uint8_t *memory;
    int64_t y_stride, x_stride;
    Region box;
} Samples;

/* Decodes any source but a JPEG into a buffer of vg_decoded_bytes. The status is IRREGULAR for an unusual file too. */
EXPORTED int64_t vg_decoded_bytes(const Source *source);
EXPORTED Status vg_decode(const Source *source, const uint8_t *data, uint8_t *buffer, Samples *samples);

typedef enum {
    AS_STORED,
    VECTORS, /* Pairs of floats, which are multiplied by `factors` as by a 2 x 2 matrix. */
    /* These become floats times factors[0], with 0 for a depth that is missing. */
    DEPTH_UINT16,
    DEPTH_HALF,
    DEPTH_FLOAT, /* factors[1] is one more value that means missing. */
} Values;

/* An output whose pixels get the value under their centres. */
typedef struct {
    uint8_t *memory;
    int64_t y_stride, x_stride, channel_stride;
    /* The picture's (x, y) lies at (sx x + kx y + tx, ky x + sy y + ty) in the output. */
    double sx, kx, tx, ky, sy, ty;
    Region covered; /* The pixels that show the picture. The others become zeros. */
    int32_t height, width;
    float factors[4];
    int64_t values;
} Sampling;

/* A source and its outputs, which follow it in memory: so many Samplings, or else a Job. */
typedef struct {
    Source source;
    int32_t samplings, background;
    int64_t unblends; /* Whether to apply vg_unblend, with the RGBA picture of the task before. */
} Task;

/* One call for many tasks leaves the interpreter to other threads for all that time. */
EXPORTED void vg_run(int count, const Task *const *tasks, const uint8_t *const *data, uint8_t *statuses);

/* Divides halves or floats by their pixel's opacity, or clears them if that is under a half but not 0. */
EXPORTED void vg_unblend(uint8_t *depth, int64_t depth_stride, int32_t sample_bytes, const uint8_t *rgba,
                         int64_t rgba_stride, int32_t height, int32_t width);

/* The pixel (x, y) with depth d > 0 is the point (m[0] x + m[1] y + m[2]) d + m[3], for each row m of its matrix. */
typedef struct {
    const float *depth, (*matrices)[3][4];
    int32_t count, height, width, portable;
} DepthMaps;

/* Writes (count, height, width, 3) points times `scale`, with zeros where there is no depth; the depth times `scale`;
 * and whether there is depth. Any output may be NULL. */
EXPORTED void vg_unproject(const DepthMaps *maps, float scale, float *points, float *scaled, uint8_t *mask);

/* Writes the distance from the origin, or 0, of every `step`-th pixel of each map into `survey`. `line` is scratch for
 * one line. `totals` gets the number of all points, the sum of their distances and the largest. */
EXPORTED void vg_distances(const DepthMaps *maps, int step, float *survey, float *line, double totals[3]);

/* World points, and a camera with a picture of `side` x `side` pixels. Its `lens` and `depth` may be NULL. */
typedef struct {
    const double (*points)[3], *lens;
    const float *depth;
    int64_t count, side;
    double fx, fy, cx, cy, tolerance;
} Overlaps;

/* How many points land in the picture, how many of those agree with its depth, and the area of the box around them. */
typedef struct {
    double inside, agreeing, area;
} Overlap;

/* Gives the overlap for each of the camera's `poses`, which are world_from_camera. */
EXPORTED void vg_overlaps(const Overlaps *job, const double (*poses)[3][4], int64_t count, Overlap *overlaps);

/* Each row has three planes of points, a depth for each, and its own centres (x, y, z). */
typedef struct {
    const float *points, *depth, *centres;
    int32_t *labels; /* Gets 1 + the index of the first nearest centre, or 0 where the depth is not positive. */
    int32_t rows, pixels, centre_count, portable;
} Regions;

EXPORTED void vg_regions(const Regions *job);

/* Rings of points that follow each other. An object is the union of its rings, and a negative one is skipped. */
typedef struct {
    const double (*points)[2];
    const int64_t *ends, *objects; /* For each ring. */
    uint8_t *masks;                /* NULL, or (objects, height, width), in which pixels inside become 1. */
    int32_t (*extents)[4];         /* Zeros, which become the box around each object's pixels. */
    uint8_t *toggles;              /* `width` + 1 zeros, to work in. */
    int64_t rings;
    int32_t height, width, covered[4]; /* Only pixels in this region are drawn. */
} Polygons;

EXPORTED void vg_fill_polygons(const Polygons *job);

typedef struct {
    enum { BRIGHTNESS, CONTRAST, SATURATION, HUE, ADDITION, HSV_SATURATION, HSV_HUE } kind;
    /* A factor from 0 to 2^16. HUE takes whole 256ths of a turn, HSV_HUE 180ths, and ADDITION its levels plus 255. */
    float amount;
} Change;

/* Applies the changes in turn to RGB pixels. */
EXPORTED void vg_jitter(const uint8_t *in, uint8_t *out, int64_t pixels, const Change *changes, int count,
                        int portable);

/* Inflates `count` zlib streams, which follow each other, into as many rows. Both need SPARE_BYTES after the last. */
EXPORTED Status vg_inflate_rows(const uint8_t *packed, const int64_t *sizes, int64_t count, uint8_t *rows,
                                int64_t length, int portable);

/* Turns `shape`, which is (rows, channels, pixels), into (rows, pixels, channels). 8 must divide the last two. */
EXPORTED void vg_interleave(const float *planes, float *out, const int64_t shape[3], int portable);

/* Writes the offset of number 0, `each`, 2 `each` and so on, for `rows` of them. Returns how many numbers there are. */
EXPORTED int64_t vg_find_varints(const uint8_t *bytes, int64_t size, int64_t each, int64_t rows, int64_t *starts);

/* The status is IRREGULAR unless the bytes start with `count` numbers below 2^16. */
EXPORTED Status vg_read_varints(const uint8_t *bytes, int64_t size, int64_t count, uint16_t *out);

#endif

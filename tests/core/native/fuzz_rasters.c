/* A libFuzzer target for the kernels of rasters.h. With SEEDED it is a program that tries seeded inputs.
 *
 * Every buffer is on the heap and has its exact size, so that AddressSanitizer sees one byte too many.
 */
#undef NDEBUG
#include <assert.h>
#include <math.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "rasters.h"

static const uint8_t *input;
static size_t input_size, taken;

/* The input, over and over. */
static uint8_t next(void) { return input[taken++ % input_size]; }
static int below(int limit) { return next() % limit; }

/* Bytes of the input, in runs between runs of `usual`, as in a render. */
static uint8_t *filled(size_t size, uint8_t usual) {
    uint8_t *bytes = malloc(size);
    int sparseness = below(4) * 20;
    for (size_t at = 0; at < size;) {
        for (int run = below(sparseness + 1); run && at < size; run--) bytes[at++] = usual;
        for (int run = 1 + below(8); run && at < size; run--) bytes[at++] = next();
    }
    return bytes;
}

static Region region_in(int width, int height) {
    int left = below(width), top = below(height);
    return (Region){left, top, left + 1 + below(width - left), top + 1 + below(height - top)};
}

/* A region in one form must show what the whole does in the other. */
static void check_png(void) {
    int width = 1 + below(40), height = 1 + below(12), sample = 1 + below(2), step = sample * (1 + below(4));
    int stride = 1 + width * step, portable = below(2), filters = below(16) ? 5 : 6;
    size_t size = (size_t)(height * stride + SPARE_BYTES);
    uint8_t *whole = filled(size, 0), *part = malloc(size);
    for (int y = 0; y < height; y++) whole[y * stride] = (uint8_t)below(filters);
    memcpy(part, whole, size);
    Region all = {0, 0, width, height}, wanted = region_in(width, height), found = wanted;
    Status status = vg_unfilter(whole, height, width, step, sample, &all, portable);
    assert(status == vg_unfilter(part, height, width, step, sample, &found, !portable));
    for (int y = wanted.top; y < wanted.bottom && status == DONE; y++) {
        for (int x = wanted.left * step; x < wanted.right * step; x++) {
            bool is_inside = y >= found.top && y < found.bottom && x >= found.left * step && x < found.right * step;
            assert(whole[y * stride + 1 + x] == (is_inside ? part[y * stride + 1 + x] : 0));
        }
    }
    free(whole), free(part);
}

static void check_exr(void) {
    int width = 1 + below(50), height = 1 + below(36), sample = 2 + 2 * below(2), start = 2 * width * below(3);
    int length = width * sample, line = start + length + 2 * width * below(3);
    int64_t offsets[3] = {0, 16 * line, 32 * line};
    uint8_t *inflated = filled((size_t)(height * line), 128), *planes[2];
    Region boxes[2];
    for (int portable = 0; portable < 2; portable++) {
        planes[portable] = malloc((size_t)(height * length));
        ExrChannel channel = {inflated, offsets, planes[portable], height, sample, line, start, length, portable};
        assert(vg_exr_channel(&channel, &boxes[portable]) == DONE);
    }
    assert(!memcmp(planes[0], planes[1], (size_t)(height * length)) && !memcmp(boxes, boxes + 1, sizeof *boxes));
    free(inflated), free(planes[0]), free(planes[1]);
}

static bool are_same_floats(const float *a, const float *b, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (a[i] != b[i] && !(isnan(a[i]) && isnan(b[i]))) return false;
    return true;
}

static void check_sampling(void) {
    Sampling job = {.values = below(5), .factors = {0.5f, 0, 0, -2}};
    job.picture_width = 1 + below(30), job.picture_height = 1 + below(9);
    job.width = 1 + below(40), job.height = 1 + below(9);
    job.patch = region_in(job.picture_width, job.picture_height), job.covered = region_in(job.width, job.height);
    job.channels = job.values == AS_STORED ? 1 + below(5) : job.values == VECTORS ? 2 : 1;
    job.sample_bytes = job.values == AS_STORED ? 1 << below(5) : job.values == VECTORS || job.values == DEPTH_FLOAT ? 4 : 2;
    job.sx = (int8_t)next() / 16.0, job.sy = (int8_t)next() / 16.0, job.tx = (int8_t)next() / 3.0;
    job.ty = (int8_t)next() / 9.0;
    if (below(2)) job.kx = (int8_t)next() / 32.0, job.ky = (int8_t)next() / 32.0, job.factors[1] = 3;

    int64_t pixel = job.channels * job.sample_bytes, row = (job.patch.right - job.patch.left) * pixel;
    job.source = (Strided){filled((size_t)(row * (job.patch.bottom - job.patch.top)), 0), row, pixel, job.sample_bytes};
    int64_t bytes = job.values == AS_STORED ? job.sample_bytes : 4, plane = job.width * job.height * bytes;
    job.target = below(2) ? (Strided){NULL, job.width * bytes, bytes, plane}
                          : (Strided){NULL, job.width * bytes * job.channels, bytes * job.channels, bytes};
    size_t size = (size_t)(plane * job.channels);
    void *outputs[2];
    for (job.portable = 0; job.portable < 2; job.portable++) {
        job.target.memory = outputs[job.portable] = memset(malloc(size), job.portable, size);
        assert(vg_sample(&job) == DONE);
    }
    assert(job.values == AS_STORED ? !memcmp(outputs[0], outputs[1], size) : are_same_floats(outputs[0], outputs[1], size / 4));
    free(job.source.memory), free(outputs[0]), free(outputs[1]);
}

static void check_points(void) {
    DepthMap map = {.scale = 0.7f};
    map.width = 1 + below(40), map.height = 1 + below(4);
    size_t count = (size_t)(map.width * map.height);
    float *depth = malloc(count * sizeof(float)), *outputs[2];
    for (size_t i = 0; i < count; i++) depth[i] = below(9) ? (float)(int8_t)next() / 7 : NAN;
    for (int i = 0; i < 12; i++) map.matrix[i / 4][i % 4] = (float)(int8_t)next() / 11;
    double totals[2][3];
    for (map.depth = depth; map.portable < 2; map.portable++) {
        float *points = outputs[map.portable] = malloc(4 * count * sizeof(float));
        vg_distances(&map, points, totals[map.portable]);
        vg_unproject(&map, points + count);
    }
    assert(!memcmp(outputs[0], outputs[1], 4 * count * sizeof(float)) && !memcmp(totals, totals + 1, sizeof *totals));
    free(depth), free(outputs[0]), free(outputs[1]);
}

/* A row must be what the same numbers are when all are read from the start. */
static void check_varints(void) {
    int64_t size = 1 + 3 * next(), each = 1 + below(90), rows = 1 + below(3), starts[3];
    uint8_t *bytes = filled((size_t)size, 1);
    for (int64_t i = 1, is_tidy = below(2); i < size && is_tidy; i++) bytes[i] &= bytes[i - 1] < 128 ? 255 : 127;
    uint16_t *all = malloc((size_t)(rows * each) * 2), *last = malloc((size_t)each * 2);
    int64_t count = vg_find_varints(bytes, size, each, rows, starts), start = starts[rows - 1];
    Status status = vg_read_varints(bytes + start, size - start, each, last);
    if (vg_read_varints(bytes, size, rows * each, all) == DONE)
        assert(count >= rows * each && status == DONE && !memcmp(all + (rows - 1) * each, last, (size_t)each * 2));
    free(bytes), free(all), free(last);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size);

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    static void (*const checks[])(void) = {check_png, check_exr, check_sampling, check_points, check_varints};
    input = bytes, input_size = size, taken = 0;
    if (size) checks[below(5)]();
    return 0;
}

#ifdef SEEDED
int main(void) {
    uint8_t bytes[499];
    for (uint64_t round = 0, state = 1; round < 10000; round++) {
        for (size_t i = 0; i < sizeof bytes; i++) bytes[i] = (uint8_t)((state = state * 6364136223846793005u + 1) >> 56);
        LLVMFuzzerTestOneInput(bytes, sizeof bytes);
    }
}
#endif

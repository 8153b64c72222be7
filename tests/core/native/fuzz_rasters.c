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

#include "vector.h"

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

static uint8_t *put(uint8_t *at, uint64_t value, int bytes, bool is_big) {
    for (int i = 0; i < bytes; i++) *at++ = (uint8_t)(value >> 8 * (is_big ? bytes - 1 - i : i));
    return at;
}

/* Writes a zlib stream of one stored block, and returns its end. */
static uint8_t *put_stored(uint8_t *at, const uint8_t *bytes, size_t size) {
    at = put(put(put(at, 0x780101, 3, true), size, 2, false), ~size, 2, false);
    return put((uint8_t *)memcpy(at, bytes, size) + size, adler_32(1, bytes, size, below(2)), 4, true);
}

static uint8_t *put_chunk(uint8_t *at, const char *name, const uint8_t *bytes, size_t size) {
    memcpy(put(at, size, 4, true), name, 4), memcpy(at + 8, bytes, size);
    return put(at + 8 + size, crc_32(at + 4, 4 + size, below(2)), 4, true);
}

/* Returns an exact copy of a file, which is sometimes damaged or cut short. */
static uint8_t *file_of(const uint8_t *bytes, const uint8_t *end, Source *source) {
    source->size = end - bytes - (below(8) ? 0 : below((int)(end - bytes)));
    uint8_t *file = memcpy(malloc((size_t)source->size), bytes, (size_t)source->size);
    if (!below(4)) file[(next() << 8 | next()) % source->size] = next();
    return file;
}

static uint8_t value_at(const Samples *samples, int x, int y, int byte) {
    bool is_inside =
        x >= samples->box.left && x < samples->box.right && y >= samples->box.top && y < samples->box.bottom;
    return is_inside ? sample_at(samples, x, y)[byte] : 0;
}

/* A region in one form must show what the whole does in the other. */
static void check_decoding(Source source, const uint8_t *bytes, const uint8_t *end) {
    uint8_t *file = file_of(bytes, end, &source);
    uint8_t *one = malloc((size_t)vg_decoded_bytes(&source)), *other = malloc((size_t)vg_decoded_bytes(&source));
    Samples whole, part;
    source.portable = below(2), source.region = (Region){0, 0, source.width, source.height};
    Status status = vg_decode(&source, file, one, &whole);
    source.portable = !source.portable, source.region = region_in(source.width, source.height);
    assert(status == vg_decode(&source, file, other, &part));
    for (int y = source.region.top; y < source.region.bottom && status == DONE; y++) {
        for (int x = source.region.left; x < source.region.right; x++)
            for (int byte = 0; byte < whole.x_stride; byte++)
                assert(value_at(&whole, x, y, byte) == value_at(&part, x, y, byte));
    }
    free(file), free(one), free(other);
}

static void check_png(void) {
    Source source = {.format = PNG};
    source.width = 1 + below(40), source.height = 1 + below(12);
    source.channels = 1 + below(4), source.sample_bytes = 1 + below(2);
    int stride = 1 + source.width * source.channels * source.sample_bytes, filters = below(16) ? 5 : 6,
        paeth = below(2);
    uint8_t *lines = filled((size_t)(source.height * stride), 0), stream[4096], file[4200] = {0};
    for (int y = 0; y < source.height; y++) lines[y * stride] = (uint8_t)(paeth && below(4) ? 4 : below(filters));
    size_t size = (size_t)(put_stored(stream, lines, (size_t)(source.height * stride)) - stream), first = next() % size;
    uint8_t *end = put_chunk(put_chunk(file + 8, "IHDR", file + 100, 13), "IDAT", stream, first);
    check_decoding(source, file, put_chunk(put_chunk(end, "IDAT", stream + first, size - first), "IEND", stream, 0));
    free(lines);
}

typedef struct {
    uint8_t *bytes;
    size_t count;
} Bits;

/* Huffman codes start with their highest bit, and numbers with their lowest. */
static void put_bits(Bits *bits, int value, int count, bool is_code) {
    for (int i = 0; i < count; i++, bits->count++)
        bits->bytes[bits->count / 8] |= (uint8_t)((value >> (is_code ? count - 1 - i : i) & 1) << bits->count % 8);
}

/* Writes `size` bytes as a zlib stream in the fixed code, with repeats of 10 bytes. Returns its end. */
static uint8_t *put_deflated(uint8_t *at, const uint8_t *bytes, size_t size) {
    Bits bits = {put(at, 0x7801, 2, true), 0};
    put_bits(&bits, 3, 3, false);
    for (size_t i = 0; i < size; i++) {
        if (i && i + 10 <= size && !memcmp(bytes + i - 1, bytes + i, 10))
            put_bits(&bits, 8 << 5, 7 + 5, true), i += 9;
        else
            put_bits(&bits, bytes[i] < 144 ? 48 + bytes[i] : 256 + bytes[i], bytes[i] < 144 ? 8 : 9, true);
    }
    return put(bits.bytes + (bits.count + 7 + 7) / 8, adler_32(1, bytes, size, 1), 4, true);
}

static void check_exr(void) {
    Source source = {.format = EXR, .channels = 1};
    source.width = 1 + below(50), source.height = 1 + below(36), source.sample_bytes = 2 + 2 * below(2);
    source.details.exr.start = 2 * below(3);
    source.details.exr.pixel_bytes = source.details.exr.start + source.sample_bytes + 2 * below(3);
    uint8_t file[30000] = {0}, *end = file + 24;
    for (int top = 0; top < source.height; top += 16) {
        size_t size = (size_t)(min(16, source.height - top) * source.width * source.details.exr.pixel_bytes);
        uint8_t *chunk = filled(size, 128), *start = end;
        if (below(2)) memset(chunk, 128, size), chunk[0] = 0;
        put(file + top / 2, (uint64_t)(start - file), 8, false);
        end = put_deflated(start + 8, chunk, size);
        put(put(start, (uint64_t)top, 4, false), (uint64_t)(end - start - 8), 4, false);
        free(chunk);
    }
    check_decoding(source, file, end);
}

/* Any bytes as a stream. A stop before its end must give the same in both forms, and need no checksum to succeed. */
static void check_inflating(void) {
    size_t length = (size_t)(1 + next()) << below(6), wanted = below(4) ? next() * length / 256 : length;
    size_t size = 2 + input_size - taken % input_size;
    uint8_t *packed = calloc(size + SPARE_BYTES, 1), *outputs[2];
    memcpy(put(packed, 0x7801, 2, true), input + taken % input_size, size - 2);
    Status statuses[2];
    for (int portable = 0; portable < 2; portable++)
        statuses[portable] =
            inflate_zlib(packed, size, outputs[portable] = malloc(length + SPARE_BYTES), length, wanted, portable);
    assert(statuses[0] == statuses[1] && (statuses[0] != DONE || !memcmp(outputs[0], outputs[1], wanted)));
    assert(crc_32(input, input_size, 0) == crc_32(input, input_size, 1));
    assert(adler_32(1, input, input_size, 0) == adler_32(1, input, input_size, 1));
    free(packed), free(outputs[0]), free(outputs[1]);
}

static bool are_same_floats(const float *a, const float *b, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (a[i] != b[i] && !(isnan(a[i]) && isnan(b[i]))) return false;
    return true;
}

static void check_sampling(void) {
    struct {
        Task task;
        Sampling output;
    } job = {{.samplings = 1}, {.values = below(5), .factors = {0.5f, 0, 0, -2}}};
    Source *source = &job.task.source;
    Sampling *to = &job.output;
    source->width = 1 + below(30), source->height = 1 + below(9), to->width = 1 + below(40), to->height = 1 + below(9);
    source->region = region_in(source->width, source->height), to->covered = region_in(to->width, to->height);
    source->channels = to->values == AS_STORED ? 1 + below(5) : to->values == VECTORS ? 2 : 1;
    source->sample_bytes = to->values == AS_STORED                              ? 1 << below(5)
                           : to->values == VECTORS || to->values == DEPTH_FLOAT ? 4
                                                                                : 2;
    to->sx = (int8_t)next() / 16.0, to->sy = (int8_t)next() / 16.0, to->tx = (int8_t)next() / 3.0;
    to->ty = (int8_t)next() / 9.0;
    if (below(2)) to->kx = (int8_t)next() / 32.0, to->ky = (int8_t)next() / 32.0, to->factors[1] = 3;

    int64_t row = (source->region.right - source->region.left) * source->channels * source->sample_bytes;
    uint8_t *samples = filled((size_t)(row * (source->region.bottom - source->region.top)), 0), status;
    int64_t bytes = to->values == AS_STORED ? source->sample_bytes : 4, plane = to->width * to->height * bytes;
    bool is_planar = below(2);
    to->x_stride = is_planar ? bytes : bytes * source->channels, to->channel_stride = is_planar ? plane : bytes;
    to->y_stride = to->width * to->x_stride, source->details.samples.y_stride = row;
    size_t size = (size_t)(plane * source->channels);
    void *outputs[2];
    for (; source->portable < 2; source->portable++) {
        to->memory = outputs[source->portable] = memset(malloc(size), source->portable, size);
        vg_run(1, (const Task *[]){&job.task}, (const uint8_t *[]){samples}, &status);
        assert(status == DONE);
    }
    assert(to->values == AS_STORED ? !memcmp(outputs[0], outputs[1], size)
                                   : are_same_floats(outputs[0], outputs[1], size / 4));
    free(samples), free(outputs[0]), free(outputs[1]);
}

static float *some_floats(size_t count) {
    float *values = malloc(count * sizeof(float));
    for (size_t i = 0; i < count; i++) values[i] = below(9) ? (float)(int8_t)next() / 7 : NAN;
    return values;
}

static void check_points(void) {
    float matrices[2][3][4];
    DepthMaps maps = {.matrices = (const float(*)[3][4])matrices, .count = 1 + below(2)};
    maps.width = 1 + below(40), maps.height = 1 + below(4);
    int step = 1 + below(70), pixels = maps.width * maps.height;
    size_t count = (size_t)(maps.count * pixels), all = 4 * count + (size_t)(maps.count * ((pixels + step - 1) / step));
    float *depth = some_floats(count), *line = malloc((size_t)maps.width * sizeof(float)), *outputs[2];
    uint8_t *masks[2];
    for (int i = 0; i < 24; i++) matrices[i / 12][i / 4 % 3][i % 4] = (float)(int8_t)next() / 11;
    double totals[2][3];
    for (maps.depth = depth; maps.portable < 2; maps.portable++) {
        float *points = outputs[maps.portable] = malloc(all * sizeof(float));
        vg_distances(&maps, step, points + 4 * count, line, totals[maps.portable]);
        vg_unproject(&maps, 0.7f, points, points + 3 * count, masks[maps.portable] = malloc(count));
    }
    assert(are_same_floats(outputs[0], outputs[1], all) && !memcmp(masks[0], masks[1], count));
    assert(!memcmp(totals, totals + 1, sizeof *totals));
    free(depth), free(line), free(outputs[0]), free(outputs[1]), free(masks[0]), free(masks[1]);
}

static void check_regions(void) {
    Regions job = {.rows = 1 + below(2)};
    job.pixels = 1 + below(90), job.centre_count = 1 + below(9);
    size_t count = (size_t)(job.rows * job.pixels);
    float *points = some_floats(3 * count), *depth = some_floats(count);
    float *centres = some_floats((size_t)(3 * job.rows * job.centre_count));
    int32_t *labels[2];
    for (job.points = points, job.depth = depth, job.centres = centres; job.portable < 2; job.portable++)
        job.labels = labels[job.portable] = malloc(count * sizeof(int32_t)), vg_regions(&job);
    assert(!memcmp(labels[0], labels[1], count * sizeof(int32_t)));
    free(points), free(depth), free(centres), free(labels[0]), free(labels[1]);
}

static void check_colours(void) {
    size_t pixels = 1 + 3 * (size_t)next();
    uint8_t *in = filled(3 * pixels, 255), *outputs[2];
    Change changes[4];
    int count = 1 + below(4);
    for (int i = 0; i < count; i++)
        changes[i].kind = next() % 7u, changes[i].amount = next() / (changes[i].kind == HUE ? 1 : 99.f);
    for (int portable = 0; portable < 2; portable++)
        vg_jitter(in, outputs[portable] = malloc(3 * pixels), (int64_t)pixels, changes, count, portable);
    assert(!memcmp(outputs[0], outputs[1], 3 * pixels));
    free(in), free(outputs[0]), free(outputs[1]);
}

/* These have nothing to compare, or too little to differ in, and must only stay inside their arrays. */
static void check_bounds(void) {
    int width = 1 + below(40), height = 1 + below(3), bytes = 2 + 2 * below(2);
    uint8_t *depth = filled((size_t)(width * height * bytes), 0), *rgba = filled((size_t)(width * height * 4), 255);
    vg_unblend(depth, width * bytes, bytes, rgba, width * 4, height, width);

    int64_t shape[3] = {height, 4 * bytes, 8 * (1 + width % 3)}, count = shape[0] * shape[1] * shape[2];
    float *planes = some_floats((size_t)count), *out = malloc((size_t)count * sizeof(float));
    vg_interleave(planes, out, shape, below(2));

    double points[4][3], pose[3][4], lens[9];
    for (int i = 0; i < 12; i++)
        points[i / 3][i % 3] = planes[i], pose[i / 4][i % 4] = planes[12 + i], lens[i % 9] = planes[24 + i];
    Overlaps job = {(const double(*)[3])points, below(2) ? lens : NULL, out + count - 64, 4, 8, 3, 3, 4, 4, 0.1};
    vg_overlaps(&job, (const double(*)[3][4]) & pose, 1, &(Overlap){0});
    free(depth), free(rgba), free(planes), free(out);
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

/* Whatever the points, the extents must be those of the pixels drawn, inside the region, and the toggles stay zeros. */
static void check_polygons(void) {
    static const double odd[] = {NAN, INFINITY, -INFINITY, 1e300, -1e300, 0.5};
    Polygons job = {.rings = 2, .height = 1 + below(20)};
    job.width = 1 + below(40);
    Region region = region_in(job.width, job.height);
    int64_t ends[2] = {below(9)}, objects[2] = {below(2) - 1, 0};
    ends[1] = ends[0] + 1 + below(9);
    double *numbers = malloc((size_t)ends[1] * 2 * sizeof(double));
    for (int64_t i = 0; i < 2 * ends[1]; i++) numbers[i] = below(16) ? next() / 4.0 - 10 : odd[below(6)];
    int32_t extent[4] = {0}, found[4] = {job.width, job.height, 0, 0};
    job.covered[0] = region.left, job.covered[1] = region.top;
    job.covered[2] = region.right, job.covered[3] = region.bottom;
    job.points = (const double(*)[2])numbers, job.ends = ends, job.objects = objects, job.extents = &extent;
    job.masks = calloc((size_t)(job.height * job.width), 1), job.toggles = calloc((size_t)job.width + 1, 1);
    vg_fill_polygons(&job);
    for (int y = 0; y < job.height; y++)
        for (int x = 0; x < job.width; x++) {
            if (!job.masks[y * job.width + x]) continue;
            assert(x >= region.left && x < region.right && y >= region.top && y < region.bottom);
            found[0] = min(found[0], x), found[1] = min(found[1], y);
            found[2] = max(found[2], x + 1), found[3] = max(found[3], y + 1);
        }
    assert(found[2] ? !memcmp(found, extent, sizeof found) : !extent[2]);
    assert(!memchr(job.toggles, 1, (size_t)job.width + 1));
    free(numbers), free(job.masks), free(job.toggles);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size);

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size) {
    static void (*const checks[])(void) = {check_inflating, check_png,     check_exr,     check_sampling,
                                           check_points,    check_regions, check_colours, check_bounds,
                                           check_varints,   check_polygons};
    input = bytes, input_size = size, taken = 0;
    if (size) checks[below(sizeof checks / sizeof *checks)]();
    return 0;
}

#ifdef SEEDED
int main(void) {
    uint8_t bytes[499];
    for (uint64_t round = 0, state = 1; round < 10000; round++) {
        for (size_t i = 0; i < sizeof bytes; i++)
            bytes[i] = (uint8_t)((state = state * 6364136223846793005u + 1) >> 56);
        LLVMFuzzerTestOneInput(bytes, sizeof bytes);
    }
}
#endif

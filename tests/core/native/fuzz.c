/* A libFuzzer target. Its input is JOB_BYTES that choose a job, and then a JPEG file. */
#undef NDEBUG
#include <assert.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "kernels.h"

/* "The whole" is the top left SIDE x SIDE pixels. That covers the seeds, and a larger picture costs no more time. */
enum { JOB_BYTES = 16, SIDE = 48 };

typedef struct {
    const uint8_t *data;
    size_t size;
    int factor;
} File;

typedef struct {
    Status status;
    uint8_t *pixels;
    size_t size;
} Result;

static Result draw(File file, Axis x, Axis y, Filter filter, int portable, bool trusted) {
    Result result = {.size = (size_t)(3 * x.count * y.count)};
    result.pixels = calloc(result.size, 1);
    Job *job = calloc(1, sizeof(Job) + sizeof(Output));
    job->filter = filter, job->portable = portable, job->count = 1;
    job->outputs[0] =
        (Output){.x = x, .y = y, .memory = result.pixels, .x_stride = 3, .y_stride = 3 * x.count, .channel_stride = 1};
    result.status = vg_draw_jpeg(job, file.data, file.size, file.factor, trusted);
    free(job);
    for (size_t i = 0; i < result.size && result.status != DONE; i++) assert(!result.pixels[i]);
    return result;
}

static bool are_equal(Result a, Result b) { return a.status == b.status && !memcmp(a.pixels, b.pixels, a.size); }

static Axis crop_axis(const uint8_t choice[2], int side) {
    int start = choice[0] % side;
    return (Axis){.start = start, .step = 1, .count = 1 + choice[1] % (side - start)};
}

static Axis resize_axis(const uint8_t choice[4]) {
    return (Axis){.start = choice[0] / 4.0 - 4,
                  .step = (choice[1] + 1) / 48.0,
                  .first = choice[2] % 4,
                  .count = 1 + choice[3] % 12,
                  .mirrored = choice[2] / 128};
}

/* A crop must have the status and the pixels of the whole, in the other form, and trusted too if the file is sound. */
static Status check_crop(File file, const uint8_t choice[4], bool portable) {
    int side = SIDE / file.factor;
    Axis all = {.step = 1, .count = side}, x = crop_axis(choice, side), y = crop_axis(choice + 2, side);
    Result whole = draw(file, all, all, BOX, portable, false), crop = draw(file, x, y, BOX, !portable, false);
    assert(crop.status == whole.status);
    for (int row = 0; row < y.count; row++) {
        const uint8_t *expected = whole.pixels + 3 * (((int)y.start + row) * side + (int)x.start);
        assert(!memcmp(crop.pixels + 3 * row * x.count, expected, 3 * (size_t)x.count));
    }
    Result trusted = draw(file, x, y, BOX, portable, true);
    assert(whole.status != DONE || are_equal(trusted, crop));
    free(whole.pixels), free(crop.pixels), free(trusted.pixels);
    return whole.status;
}

static Status check_forms(File file, const uint8_t choice[8], Filter filter, bool trusted) {
    Axis x = resize_axis(choice), y = resize_axis(choice + 4);
    Result portable = draw(file, x, y, filter, 1, trusted), other = draw(file, x, y, filter, choice[2] & 2, trusted);
    assert(are_equal(portable, other));
    free(portable.pixels), free(other.pixels);
    return portable.status;
}

int LLVMFuzzerTestOneInput(const uint8_t *input, size_t size);

int LLVMFuzzerTestOneInput(const uint8_t *input, size_t size) {
    if (size < JOB_BYTES) return 0;
    File file = {input + JOB_BYTES, size - JOB_BYTES, 1 << input[0] % 4};
    Status cropped = check_crop(file, input + 4, input[2] % 2);

    file.factor = 1 << input[1] % 4;
    bool trusted = input[2] / 128;
    Status resized = check_forms(file, input + 8, (Filter)(input[3] % (POINT + 1)), trusted);
    assert(resized == cropped || (trusted && cropped != DONE));
    return 0;
}

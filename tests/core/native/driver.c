/* Runs the jobs that harness.py sends, so that the kernels can be tested under sanitizers or an emulator.
 *
 * Every buffer is on the heap and has its exact size, so that AddressSanitizer sees one byte too many.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernels.h"

enum { MOST_OUTPUTS = 8 };

typedef struct {
    uint8_t *bytes;
    size_t size;
} Buffer;

static double read_number(void) {
    double number;
    if (fread(&number, sizeof number, 1, stdin) != 1) exit(0);
    return number;
}

static int32_t read_integer(void) { return (int32_t)read_number(); }

static Buffer read_buffer(void) {
    size_t size = (size_t)read_integer();
    Buffer buffer = {malloc(size), size};
    if (fread(buffer.bytes, 1, size, stdin) != size) abort();
    return buffer;
}

static void read_axis(Axis *axis) {
    axis->start = read_number(), axis->step = read_number();
    axis->first = read_integer(), axis->count = read_integer(), axis->mirrored = read_integer();
}

static Status draw_jpeg(const Job *job) {
    Buffer file = read_buffer();
    int factor = read_integer(), trusted = read_integer();
    Status status = vg_draw_jpeg(job, file.bytes, file.size, factor, trusted);
    free(file.bytes);
    return status;
}

static Status draw_patch(const Job *job) {
    Buffer samples = read_buffer();
    Patch patch = {0};
    patch.memory = samples.bytes, patch.y_stride = read_integer();
    patch.left = read_integer(), patch.top = read_integer();
    patch.right = read_integer(), patch.bottom = read_integer();
    patch.width = read_integer(), patch.height = read_integer();
    patch.channels = read_integer(), patch.background = read_integer();
    Status status = vg_draw_patch(job, &patch);
    free(samples.bytes);
    return status;
}

static void answer_one(void) {
    int count = read_integer();
    if (count > MOST_OUTPUTS) abort();
    Job *job = calloc(1, sizeof(Job) + (size_t)count * sizeof(Output));
    job->count = count, job->filter = (uint32_t)read_integer(), job->portable = read_integer();
    Buffer targets[MOST_OUTPUTS], levels[MOST_OUTPUTS];
    for (int i = 0; i < count; i++) {
        Output *output = &job->outputs[i];
        read_axis(&output->x), read_axis(&output->y);
        targets[i] = read_buffer(), levels[i] = read_buffer();
        output->memory = targets[i].bytes + read_integer();
        output->levels = levels[i].size ? (void *)levels[i].bytes : NULL;
        output->y_stride = read_integer(), output->x_stride = read_integer(), output->channel_stride = read_integer();
    }

    putchar((int)(read_integer() ? draw_jpeg(job) : draw_patch(job)));
    for (int i = 0; i < count; i++) {
        fwrite(targets[i].bytes, 1, targets[i].size, stdout);
        free(targets[i].bytes), free(levels[i].bytes);
    }
    fflush(stdout);
    free(job);
}

int main(void) {
    for (;;) answer_one();
}

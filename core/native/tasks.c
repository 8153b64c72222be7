/* Decodes many pictures and draws their outputs, in one call. */
#include <stdlib.h>

#include "vector.h"

int64_t vg_decoded_bytes(const Source *source) {
    if (source->format == SAMPLES) return 0;
    const Region *box = &source->region;
    int64_t pixel = (int64_t)source->channels * source->sample_bytes;
    if (source->format == ZSTD) return pixel * (box->right - box->left) * (box->bottom - box->top);
    return source->height * (1 + pixel * source->width) + SPARE_BYTES;
}

Status vg_decode(const Source *source, const uint8_t *data, uint8_t *buffer, Samples *samples) {
    if (source->format == PNG) return decode_png(source, data, buffer, samples);
    if (source->format == EXR) return decode_exr(source, data, buffer, samples);
    int64_t pixel = (int64_t)source->channels * source->sample_bytes;
    if (source->format == SAMPLES) {
        *samples = (Samples){data, source->details.samples.y_stride, pixel, source->region};
        return DONE;
    }
    size_t length = (size_t)vg_decoded_bytes(source), start = (size_t)source->details.zstd.start;
    *samples = (Samples){buffer, pixel * (source->region.right - source->region.left), pixel, source->region};
    size_t filled =
        source->details.zstd.decompress(buffer, length, data + start, (size_t)source->details.zstd.end - start);
    return filled == length ? DONE : IRREGULAR;
}

static Status draw_from(const Task *task, const Samples *samples) {
    const Source *source = &task->source;
    const Region *box = &samples->box;
    if (!task->samplings) {
        Patch patch = {samples->memory, samples->y_stride, box->left,      box->top,         box->right,
                       box->bottom,     source->width,     source->height, source->channels, task->background};
        return vg_draw_patch((const Job *)(task + 1), &patch);
    }
    Status status = DONE;
    for (int i = 0; i < task->samplings && status == DONE; i++)
        status = sample(source, samples, (const Sampling *)(task + 1) + i);
    return status;
}

static void unblend(const Source *source, const Samples *depth, const Samples *rgba) {
    int left = max(depth->box.left, rgba->box.left), width = min(depth->box.right, rgba->box.right) - left;
    int top = max(depth->box.top, rgba->box.top), height = min(depth->box.bottom, rgba->box.bottom) - top;
    if (width > 0 && height > 0)
        vg_unblend((uint8_t *)sample_at(depth, left, top), depth->y_stride, source->sample_bytes,
                   sample_at(rgba, left, top), rgba->y_stride, height, width);
}

typedef struct {
    uint8_t *memory;
    int64_t room;
    Samples samples;
} Buffer;

static Status decode_into(Buffer *buffer, const Source *source, const uint8_t *data) {
    int64_t needed = vg_decoded_bytes(source);
    if (needed > buffer->room) {
        free(buffer->memory);
        buffer->room = (buffer->memory = malloc((size_t)needed)) ? needed : 0;
    }
    return needed > buffer->room ? NO_MEMORY : vg_decode(source, data, buffer->memory, &buffer->samples);
}

void vg_run(int count, const Task *const *tasks, const uint8_t *const *data, uint8_t *statuses) {
    Buffer usual = {0}, second = {0}; /* They serve all the tasks, so that they stay in the cache. */
    Reused *reused = NULL;
    for (int i = 0; i < count; i++) {
        const Task *task = tasks[i];
        const Source *source = &task->source;
        Buffer *buffer = task->unblends ? &second : &usual;
        Status status = IRREGULAR;
        if (source->format == JPEG) {
            status = draw_jpeg_with(&reused, (const Job *)(task + 1), data[i], (size_t)source->size,
                                    (int)source->details.jpeg.factor, (int)source->details.jpeg.trusted);
        } else if ((!task->unblends || statuses[i - 1] == DONE) &&
                   (status = decode_into(buffer, source, data[i])) == DONE) {
            if (task->unblends) unblend(source, &buffer->samples, &usual.samples);
            status = draw_from(task, &buffer->samples);
        }
        statuses[i] = (uint8_t)status;
    }
    free(usual.memory), free(second.memory), free(reused);
}

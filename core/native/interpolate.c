/* The POINT filter: bilinear interpolation as cv2.warpAffine does it, with one rounding and no antialiasing. */
#include <stdlib.h>
#include <string.h>

#include "resample.h"

/* A position between `line` and the next. Lines -1, length and length + 1 are black. */
typedef struct {
    int line;
    float onward;
} Between;

/* The position of pixel i, counted along the picture. */
static Between position(const Axis *axis, int i, int length) {
    double at = axis->start + (axis->first + i + 0.5) * axis->step - 0.5;
    at = at > -1 ? (at < length ? at : length) : -1;
    int line = (int)(at + 1) - 1;
    return (Between){line, (float)(at - line)};
}

/* The lines that an output reads, black ones included. */
static Box reach(const Output *output, const Picture *picture) {
    const Axis *x = &output->x, *y = &output->y;
    Box box = {INT32_MAX, INT32_MAX, -1, -1};
    for (int i = 0; i < x->count; i++) {
        int line = position(x, i, picture->width).line;
        box.left = min(box.left, line), box.right = max(box.right, line + 2);
    }
    for (int i = 0; i < y->count; i++) {
        int line = position(y, i, picture->height).line;
        box.top = min(box.top, line), box.bottom = max(box.bottom, line + 2);
    }
    return box;
}

static Box inside(Box box, const Picture *picture) {
    box = (Box){max(box.left, 0), max(box.top, 0), min(box.right, picture->width), min(box.bottom, picture->height)};
    return box.left < box.right && box.top < box.bottom ? box : (Box){0};
}

typedef struct {
    Picture *picture;
    Box reach, shown;
    int count;
    Between *columns;
    uint8_t *bytes; /* A row of the picture, in planes of `stride`, from column reach.left on. */
    ptrdiff_t stride;
} Across;

/* Interpolates row `y` along x, into planes of `count` values. */
static void interpolate_row(const Across *across, int y, float *restrict out) {
    Picture *picture = across->picture;
    int count = across->count;
    if (y < across->shown.top || y >= across->shown.bottom) {
        memset(out, 0, (size_t)(picture->planes * count) * sizeof *out);
        return;
    }
    uint8_t *planes[3];
    for (int c = 0; c < 3; c++)
        planes[c] = across->bytes + c % picture->planes * across->stride + (across->shown.left - across->reach.left);
    picture->read(picture, y, across->shown.left, across->shown.right, planes);
    for (int c = 0; c < picture->planes; c++, out += count) {
        memset(planes[c] + (across->shown.right - across->shown.left), 0, 2);
        const uint8_t *row = across->bytes + c * across->stride;
        for (int i = 0; i < count; i++) {
            const uint8_t *pair = row + across->columns[i].line;
            out[i] = (float)pair[0] + (float)(pair[1] - pair[0]) * across->columns[i].onward;
        }
    }
}

static void blend(const float *restrict upper, const float *restrict lower, float onward, int count,
                  uint8_t *restrict out) {
    for (int i = 0; i < count; i++) out[i] = (uint8_t)(int)(upper[i] + (lower[i] - upper[i]) * onward + 0.5f);
}

static Status interpolate_output(Picture *picture, const Output *output) {
    int count = output->x.count, values = picture->planes * count;
    if (!count || !output->y.count) return DONE;
    Across across = {picture, reach(output, picture), {0}, count, NULL, NULL, 0};
    across.shown = inside(across.reach, picture);
    across.stride = across.reach.right - across.reach.left + LANES + 2;
    across.columns = calloc(1, (size_t)count * sizeof(Between) + (size_t)values * (2 * sizeof(float) + 1) + LANES +
                                   (size_t)(picture->planes * across.stride));
    if (!across.columns) return NO_MEMORY;
    float *upper = (float *)(across.columns + count), *lower = upper + values;
    uint8_t *line = (uint8_t *)(lower + values);
    across.bytes = line + values + LANES;
    const uint8_t *planes[3];
    for (int c = 0; c < 3; c++) planes[c] = line + c % picture->planes * count;
    for (int i = 0; i < count; i++) {
        Between *column = &across.columns[output->x.mirrored ? count - 1 - i : i];
        *column = position(&output->x, i, picture->width);
        column->line -= across.reach.left;
    }

    for (int i = 0, held = INT32_MIN; i < output->y.count; i++) {
        Between row = position(&output->y, i, picture->height);
        if (row.line == held + 1) {
            float *spare = upper;
            upper = lower, lower = spare;
        } else if (row.line != held) {
            interpolate_row(&across, row.line, upper);
        }
        if (row.line != held) interpolate_row(&across, row.line + 1, lower);
        held = row.line;
        blend(upper, lower, row.onward, values, line);
        picture->form->emit(planes, output,
                            output->memory + (output->y.mirrored ? output->y.count - 1 - i : i) * output->y_stride);
    }
    free(across.columns);
    return DONE;
}

Status interpolate(const Job *job, Picture *picture) {
    Box needed = {picture->width, picture->height, 0, 0};
    for (int64_t i = 0; i < job->count; i++) {
        Box box = inside(reach(&job->outputs[i], picture), picture);
        if (box.right)
            needed = (Box){min(needed.left, box.left), min(needed.top, box.top), max(needed.right, box.right),
                           max(needed.bottom, box.bottom)};
    }
    Status status = picture->prepare ? picture->prepare(picture, needed.right ? needed : (Box){0}) : DONE;
    for (int64_t i = 0; i < job->count && status == DONE; i++) status = interpolate_output(picture, &job->outputs[i]);
    return status;
}

/* Antialiased resampling with Pillow's arithmetic: along x into bytes, and then along y.
 *
 * Both passes are weighted sums of whole lines, which any processor can vectorise at any scale. For the pass along x,
 * strips of LANES rows are transposed first, and transposed back afterwards.
 */
#include "resample.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define PI 3.14159265358979323846

static const double SUPPORT[] = {[BILINEAR] = 1, [BICUBIC] = 2, [LANCZOS] = 3, [BOX] = 0.5};

/* Weights are clamped to this, so that their halves fit 16 bits for any box. Real ones are far smaller. */
static const double HEAVIEST = 8;

/* The taps of one axis of one output. */
typedef struct {
    Taps *taps;
    int from, to;    /* The output pixels that read some content. */
    int first, last; /* The lines that those read: first <= line < last. */
    int most;        /* The most lines that one reads. */
    bool is_copy;    /* Whether output pixel from + i is just line first + i. */
} Line;

typedef struct {
    Line x, y;
} Plan;

INLINE double sinc(double x) { return x == 0 ? 1 : sin(x * PI) / (x * PI); }

INLINE double weigh(Filter filter, double x) {
    double distance = fabs(x);
    switch (filter) {
    case BILINEAR:
        return distance < 1 ? 1 - distance : 0;
    case BICUBIC: /* Keys's cubic with a = -0.5. */
        if (distance < 1) return (1.5 * distance - 2.5) * distance * distance + 1;
        return distance < 2 ? (((distance - 5) * distance + 8) * distance - 4) * -0.5 : 0;
    case LANCZOS:
        return -3 <= x && x < 3 ? sinc(x) * sinc(x / 3) : 0;
    default:
        return -0.5 < x && x <= 0.5;
    }
}

INLINE int line_at(double position, int least, int most) {
    return position > least ? (position < most ? (int)position : most) : least;
}

/* The taps of the pixel at `centre`. Lines beyond the picture are left out, and the others weigh more. */
INLINE Taps taps_at(Filter filter, double centre, double widening, int length, double *exact, Weights *weights) {
    double support = SUPPORT[filter] * widening, narrowing = 1 / widening, total = 0;
    int first = line_at(centre - support + 0.5, 0, length - 1);
    int count = line_at(centre + support + 0.5, first + 1, length) - first;
    for (int i = 0; i < count; i++) total += exact[i] = weigh(filter, (first + i - centre + 0.5) * narrowing);
    if (!(total > 0)) exact[0] = total = count = 1;

    Taps taps = {first, 0, weights};
    for (int i = 0, kept = 0; i < count; i++) {
        double share = exact[i] / total;
        share = share < -HEAVIEST ? -HEAVIEST : share > HEAVIEST ? HEAVIEST : share;
        int weight = (int)((share < 0 ? -0.5 : 0.5) + share * (1 << WEIGHT_BITS));
        if (!weight && !kept) { /* Zeros at either end are dropped. */
            taps.first += i + 1 < count;
            continue;
        }
        weights[kept / 2].high[kept % 2] = (int16_t)(weight >> HALF_BITS);
        weights[kept / 2].low[kept % 2] = (int16_t)(weight & ((1 << HALF_BITS) - 1));
        kept++;
        if (weight) taps.count = kept;
    }
    taps.count = max(taps.count, 1);
    return taps;
}

/* `low` and `high` bound the content along this axis. */
static bool plan_line(Line *line, const Axis *axis, Filter filter, int length, int low, int high) {
    double widening = axis->step > 1 ? axis->step : 1;
    size_t count = (size_t)axis->count, pairs = (size_t)line_at(SUPPORT[filter] * widening, 0, length) + 2;
    line->taps = calloc(1, count * (sizeof(Taps) + pairs * sizeof(Weights)) + 2 * pairs * sizeof(double));
    if (!line->taps) return false;
    double *exact = (double *)(line->taps + count);
    Weights *weights = (Weights *)(exact + 2 * pairs);

    double reach = SUPPORT[filter] * widening + 2;
    for (int i = 0; i < axis->count; i++, weights += pairs) {
        double centre = axis->start + (axis->first + i + 0.5) * axis->step;
        /* Pixels far from the content get no taps. Those beyond the picture read its edge, which may be content. */
        if ((low > 0 && centre + reach < low) || (high < length && centre - reach > high)) continue;
        line->taps[axis->mirrored ? axis->count - 1 - i : i] =
            filter == BILINEAR ? taps_at(BILINEAR, centre, widening, length, exact, weights)
                               : taps_at(filter, centre, widening, length, exact, weights);
    }
    for (int i = 0; i < axis->count; i++) {
        const Taps *taps = &line->taps[i];
        if (!taps->count || taps->first >= high || taps->first + taps->count <= low) continue;
        if (!line->to) line->from = i;
        line->to = i + 1;
    }
    line->first = length;
    line->is_copy = true;
    for (int i = line->from; i < line->to; i++) {
        const Taps *taps = &line->taps[i];
        line->first = min(line->first, taps->first);
        line->last = max(line->last, taps->first + taps->count);
        line->most = max(line->most, taps->count);
        line->is_copy &= taps->count == 1 && taps->first == line->taps[line->from].first + i - line->from;
    }
    return true;
}

static bool shows_content(const Plan *plan) { return plan->x.to && plan->y.to; }

/* Planes of rows, in one allocation. */
typedef struct {
    uint8_t *memory;
    ptrdiff_t stride, plane_stride;
} Planes;

static Planes allocate(int planes, int rows, int width) {
    /* An odd number of vectors, so that the rows of a strip do not compete for the same cache sets. */
    ptrdiff_t stride = (round_up(width, LANES) + LANES) | LANES;
    return (Planes){malloc((size_t)(planes * stride) * (size_t)rows), stride, stride * rows};
}

INLINE uint8_t *row_of(Planes planes, int plane, int y) {
    return planes.memory + plane * planes.plane_stride + y * planes.stride;
}

static void read_row(Picture *picture, int y, const Line *x, Planes into, int row, int column) {
    uint8_t *planes[3];
    for (int c = 0; c < 3; c++) planes[c] = row_of(into, c % picture->planes, row) + column;
    picture->read(picture, y, x->first, x->last, planes);
}

/* The result of the pass along x. It is made as the pass along y needs it, so that it stays in the cache. */
typedef struct {
    Planes rows, strip;
    int top, bottom; /* The picture's rows that `rows` holds. */
    uint8_t *columns, *blended;
} Narrow;

/* Adds up to LANES rows at the bottom. */
static void resample_x(Picture *picture, const Plan *plan, Narrow *narrow) {
    const Form *form = picture->form;
    const Line *x = &plan->x;
    int row = narrow->bottom - narrow->top, height = min(plan->y.last - narrow->bottom, LANES), count = x->to - x->from;
    for (int y = 0; y < height; y++)
        read_row(picture, narrow->bottom++, x, x->is_copy ? narrow->rows : narrow->strip, x->is_copy ? row + y : y, 0);
    for (int c = 0; c < picture->planes && !x->is_copy; c++) {
        form->to_columns(row_of(narrow->strip, c, 0), narrow->strip.stride, x->last - x->first, narrow->columns);
        form->blend_columns(narrow->columns, x->first, x->taps + x->from, count, narrow->blended);
        form->to_rows(narrow->blended, count, row_of(narrow->rows, c, row), narrow->rows.stride);
    }
}

/* Makes `narrow` hold the rows that `taps` reads. */
static void move_to(Picture *picture, const Plan *plan, Narrow *narrow, const Taps *taps) {
    if (taps->first >= narrow->top && taps->first + taps->count <= narrow->bottom) return;
    int kept = taps->first < narrow->top ? 0 : max(narrow->bottom - taps->first, 0);
    for (int c = 0; c < picture->planes && kept; c++)
        memmove(row_of(narrow->rows, c, 0), row_of(narrow->rows, c, taps->first - narrow->top),
                (size_t)(kept * narrow->rows.stride));
    narrow->top = taps->first, narrow->bottom = taps->first + kept;
    while (narrow->bottom < taps->first + taps->count) resample_x(picture, plan, narrow);
}

/* Makes each row in `line`, and writes it out. Without `narrow`, rows come straight from the picture. */
static void resample_y(Picture *picture, const Plan *plan, Narrow *narrow, Planes line, const Output *output) {
    const Form *form = picture->form;
    const Line *x = &plan->x, *y = &plan->y;
    const uint8_t *planes[3];
    for (int c = 0; c < 3; c++) planes[c] = row_of(line, c % picture->planes, 0);

    bool is_filled = false;
    for (int done = 0; done < output->y.count; done++) {
        int row = output->y.mirrored ? output->y.count - 1 - done : done; /* Down the picture. */
        bool is_empty = !shows_content(plan) || row < y->from || row >= y->to;
        for (int c = 0; c < picture->planes && !is_filled && (is_empty || !done); c++)
            memset(row_of(line, c, 0), picture->fill[c], (size_t)output->x.count);
        is_filled = is_empty;
        if (!is_empty && narrow) move_to(picture, plan, narrow, y->taps + row);
        if (!is_empty && !narrow) read_row(picture, y->taps[row].first, x, line, 0, x->from);
        for (int c = 0; c < picture->planes && !is_empty; c++) {
            uint8_t *out = row_of(line, c, 0);
            if (narrow)
                form->blend_rows(row_of(narrow->rows, c, 0), narrow->rows.stride, narrow->top, y->taps + row,
                                 x->to - x->from, out + x->from);
            if (x->to < output->x.count) memset(out + x->to, picture->fill[c], LANES);
        }
        form->emit(planes, output, output->memory + row * output->y_stride);
    }
}

static Status draw_output(Picture *picture, const Plan *plan, const Output *output) {
    Planes line = allocate(picture->planes, 1, output->x.count);
    Narrow narrow = {0};
    uint8_t *memory = NULL;
    bool blends = shows_content(plan) && !(plan->x.is_copy && plan->y.is_copy);
    if (blends) {
        int wide = plan->x.last - plan->x.first, count = plan->x.to - plan->x.from;
        narrow.rows = allocate(picture->planes, plan->y.most + LANES, count);
        narrow.strip = allocate(picture->planes, LANES, wide);
        memory = calloc((size_t)(round_up(wide + 1, GROUP) + round_up(count, GROUP) + 1), LANES);
        if (memory) {
            narrow.columns = memory + -(uintptr_t)memory % LANES;
            narrow.blended = narrow.columns + (ptrdiff_t)round_up(wide + 1, GROUP) * LANES;
        }
    }
    bool has_memory = line.memory && (!blends || (narrow.rows.memory && narrow.strip.memory && memory));
    if (has_memory) resample_y(picture, plan, blends ? &narrow : NULL, line, output);
    free(line.memory), free(narrow.rows.memory), free(narrow.strip.memory), free(memory);
    return has_memory ? DONE : NO_MEMORY;
}

Status draw(const Job *job, Picture *picture) {
    if (job->filter == POINT) return interpolate(job, picture);
    Plan *plans = calloc((size_t)job->count + 1, sizeof(Plan));
    if (!plans) return NO_MEMORY;
    Status status = DONE;
    Box content = picture->content, needed = {picture->width, picture->height, 0, 0};
    for (int64_t i = 0; i < job->count && status == DONE; i++) {
        Line *x = &plans[i].x, *y = &plans[i].y;
        if (!plan_line(x, &job->outputs[i].x, job->filter, picture->width, content.left, content.right) ||
            !plan_line(y, &job->outputs[i].y, job->filter, picture->height, content.top, content.bottom))
            status = NO_MEMORY;
        else if (shows_content(&plans[i]))
            needed = (Box){min(needed.left, x->first), min(needed.top, y->first), max(needed.right, x->last),
                           max(needed.bottom, y->last)};
    }
    if (status == DONE && picture->prepare) status = picture->prepare(picture, needed.right ? needed : (Box){0});
    for (int64_t i = 0; i < job->count; i++) {
        if (status == DONE) status = draw_output(picture, &plans[i], &job->outputs[i]);
        free(plans[i].x.taps);
        free(plans[i].y.taps);
    }
    free(plans);
    return status;
}

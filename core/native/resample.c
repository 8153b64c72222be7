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

static const double SUPPORT[] = {[BILINEAR] = 1, [BICUBIC] = 2, [LANCZOS] = 3, [BOX] = 0.5, [POINT] = 1};

/* Weights are clamped to this, so that their halves fit 16 bits for any box. Real ones are far smaller. */
static const double HEAVIEST = 8;

/* The taps of one axis of one output. */
typedef struct {
    Taps *taps;
    int from, to;    /* The output pixels that read some content. */
    int first, last; /* The lines that those read: first <= line < last. */
    bool is_copy;    /* Whether output pixel from + i is just line first + i. */
} Line;

typedef struct {
    Line x, y;
    uint8_t fill[3]; /* The output pixels that read no content. */
} Plan;

INLINE double sinc(double x) { return x == 0 ? 1 : sin(x * PI) / (x * PI); }

INLINE double weigh(Filter filter, double x) {
    double distance = fabs(x);
    switch (filter) {
    case BILINEAR:
    case POINT:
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

/* The taps of the pixel at `centre`. Lines beyond the picture are left out. Except with POINT, the others then
 * weigh more. */
INLINE Taps taps_at(Filter filter, double centre, double widening, int length, double *exact, Weights *weights) {
    double support = SUPPORT[filter] * widening, narrowing = 1 / widening, total = 0;
    int first = line_at(centre - support + 0.5, 0, length - 1);
    int count = line_at(centre + support + 0.5, first + 1, length) - first;
    for (int i = 0; i < count; i++) total += exact[i] = weigh(filter, (first + i - centre + 0.5) * narrowing);
    if (filter == POINT) {
        if (!(total > 0)) return (Taps){0, 0, weights};
        total = 1;
    }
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
    double widening = axis->step > 1 && filter != POINT ? axis->step : 1;
    size_t count = (size_t)axis->count, pairs = (size_t)line_at(SUPPORT[filter] * widening, 0, length) + 2;
    line->taps = calloc(1, count * (sizeof(Taps) + pairs * sizeof(Weights)) + 2 * pairs * sizeof(double));
    if (!line->taps) return false;
    double *exact = (double *)(line->taps + count);
    Weights *weights = (Weights *)(exact + 2 * pairs);

    for (int i = 0; i < axis->count; i++, weights += pairs) {
        double centre = axis->start + (axis->first + i + 0.5) * axis->step;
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
        line->is_copy &= taps->count == 1 && taps->weights->high[0] == 1 << (WEIGHT_BITS - HALF_BITS) &&
                         taps->first == line->taps[line->from].first + i - line->from;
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

/* Fills `narrow` with the rows that the pass along y reads. */
static bool resample_x(Picture *picture, const Plan *plan, Planes narrow) {
    const Form *form = picture->form;
    const Line *x = &plan->x;
    int height = plan->y.last - plan->y.first, wide = x->last - x->first, count = x->to - x->from;
    if (x->is_copy) {
        for (int y = 0; y < height; y++) read_row(picture, plan->y.first + y, x, narrow, y, 0);
        return true;
    }
    Planes strip = allocate(picture->planes, LANES, wide);
    uint8_t *memory = calloc((size_t)(round_up(wide + 1, GROUP) + round_up(count, GROUP) + 1), LANES);
    bool has_memory = strip.memory && memory;
    for (int top = 0; has_memory && top < height; top += LANES) {
        uint8_t *columns = memory + -(uintptr_t)memory % LANES;
        uint8_t *blended = columns + (ptrdiff_t)round_up(wide + 1, GROUP) * LANES;
        for (int y = top; y < min(top + LANES, height); y++) read_row(picture, plan->y.first + y, x, strip, y - top, 0);
        for (int c = 0; c < picture->planes; c++) {
            form->to_columns(row_of(strip, c, 0), strip.stride, wide, columns);
            form->blend_columns(columns, x->first, x->taps + x->from, count, blended);
            form->to_rows(blended, count, row_of(narrow, c, top), narrow.stride);
        }
    }
    free(strip.memory);
    free(memory);
    return has_memory;
}

/* Makes each row in `line`, and writes it out. Without `narrow`, rows come straight from the picture. */
static void resample_y(Picture *picture, const Plan *plan, Planes narrow, Planes line, const Output *output) {
    const Form *form = picture->form;
    const Line *x = &plan->x, *y = &plan->y;
    const uint8_t *planes[3];
    for (int c = 0; c < 3; c++) planes[c] = row_of(line, c % picture->planes, 0);

    bool is_filled = false;
    for (int row = 0; row < output->y.count; row++) {
        bool is_empty = !shows_content(plan) || row < y->from || row >= y->to;
        for (int c = 0; c < picture->planes && !is_filled && (is_empty || !row); c++)
            memset(row_of(line, c, 0), plan->fill[c], (size_t)output->x.count);
        is_filled = is_empty;
        if (!is_empty && !narrow.memory) read_row(picture, y->taps[row].first, x, line, 0, x->from);
        for (int c = 0; c < picture->planes && !is_empty; c++) {
            uint8_t *out = row_of(line, c, 0);
            if (narrow.memory)
                form->blend_rows(row_of(narrow, c, 0), narrow.stride, y->first, y->taps + row, x->to - x->from,
                                 out + x->from);
            if (x->to < output->x.count) memset(out + x->to, plan->fill[c], LANES);
        }
        form->emit(planes, output, output->memory + row * output->y_stride);
    }
}

static Status draw_output(Picture *picture, const Plan *plan, const Output *output) {
    Planes line = allocate(picture->planes, 1, output->x.count), narrow = {0};
    bool has_memory = line.memory;
    if (has_memory && shows_content(plan) && !(plan->x.is_copy && plan->y.is_copy)) {
        int rows = round_up(plan->y.last - plan->y.first + 1, LANES);
        narrow = allocate(picture->planes, rows, plan->x.to - plan->x.from);
        has_memory = narrow.memory && resample_x(picture, plan, narrow);
    }
    if (has_memory) resample_y(picture, plan, narrow, line, output);
    free(line.memory);
    free(narrow.memory);
    return has_memory ? DONE : NO_MEMORY;
}

Status draw(const Job *job, Picture *picture) {
    Plan *plans = calloc((size_t)job->count + 1, sizeof(Plan));
    if (!plans) return NO_MEMORY;
    Status status = DONE;
    Box content = picture->content, needed = {picture->width, picture->height, 0, 0};
    /* Next to black, any other fill is content too. */
    if (job->filter == POINT && (picture->fill[0] || picture->fill[1] || picture->fill[2]))
        content = (Box){0, 0, picture->width, picture->height};
    for (int64_t i = 0; i < job->count && status == DONE; i++) {
        Line *x = &plans[i].x, *y = &plans[i].y;
        if (job->filter != POINT) memcpy(plans[i].fill, picture->fill, sizeof picture->fill);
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

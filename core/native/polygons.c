/* Fills polygons by the even-odd rule at pixel centres. It has one form, since memchr and memset do the work. */
#include <math.h>
#include <string.h>

#include "rasters.h"

/* Returns the first pixel whose centre is not before `edge`, from `low` to `high`. NaN gives `low`. */
static int32_t first_after(double edge, int32_t low, int32_t high) {
    double pixel = ceil(edge - 0.5);
    return pixel > low ? (pixel < high ? (int32_t)pixel : high) : low;
}

static void fill_ring(const Polygons *job, const double (*ring)[2], int64_t count, int64_t object) {
    const int32_t *covered = job->covered;
    int32_t *extent = job->extents[object];
    uint8_t *toggles = job->toggles;
    double top = INFINITY, bottom = -INFINITY;
    for (int64_t i = 0; i < count; i++) top = fmin(top, ring[i][1]), bottom = fmax(bottom, ring[i][1]);
    int32_t end_row = first_after(bottom, covered[1], covered[3]);
    for (int32_t row = first_after(top, covered[1], covered[3]); row < end_row; row++) {
        double y = row + 0.5;
        int32_t left = covered[2], right = covered[0];
        for (int64_t i = 0, before = count - 1; i < count; before = i++) {
            const double *a = ring[before], *b = ring[i];
            if ((a[1] <= y) == (b[1] <= y)) continue;
            int32_t x = first_after(a[0] + (y - a[1]) / (b[1] - a[1]) * (b[0] - a[0]), covered[0], covered[2]);
            toggles[x] ^= 1;
            left = x < left ? x : left, right = x > right ? x : right;
        }
        /* A closed ring crosses a row an even number of times, so the toggles come in pairs. */
        for (uint8_t *start; left < right && (start = memchr(toggles + left, 1, (size_t)(right - left)));) {
            uint8_t *stop = memchr(start + 1, 1, (size_t)(toggles + right - start));
            *start = *stop = 0;
            int32_t from = (int32_t)(start - toggles), to = (int32_t)(stop - toggles);
            if (job->masks)
                memset(job->masks + (object * job->height + row) * job->width + from, 1, (size_t)(to - from));
            if (extent[0] == extent[2]) extent[0] = from, extent[1] = row, extent[2] = to, extent[3] = row + 1;
            extent[0] = from < extent[0] ? from : extent[0], extent[2] = to > extent[2] ? to : extent[2];
            extent[1] = row < extent[1] ? row : extent[1], extent[3] = row >= extent[3] ? row + 1 : extent[3];
            left = to;
        }
    }
}

void vg_fill_polygons(const Polygons *job) {
    for (int64_t i = 0, start = 0; i < job->rings; start = job->ends[i++])
        if (job->objects[i] >= 0) fill_ring(job, job->points + start, job->ends[i] - start, job->objects[i]);
}

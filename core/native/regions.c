/* The nearest of a few centres to each point. The vector form is this code, compiled for AVX2. */
#include <math.h>

#include "vector.h"

enum { AT_ONCE = 32 };

INLINE void label(const float *points, const float *depth, ptrdiff_t count, const float *centres, int centre_count,
                  int32_t *labels) {
    for (ptrdiff_t next = 0; next < count;) {
        float x[AT_ONCE] = {0}, y[AT_ONCE] = {0}, z[AT_ONCE] = {0}, least[AT_ONCE];
        ptrdiff_t places[AT_ONCE];
        int32_t nearest[AT_ONCE], held = 0;
        for (; next < count && held < AT_ONCE; next++) {
            x[held] = points[next], y[held] = points[count + next], z[held] = points[2 * count + next];
            places[held] = next, labels[next] = 0;
            held += depth[next] > 0;
        }
        for (int i = 0; i < AT_ONCE; i++) least[i] = INFINITY, nearest[i] = 1;
        for (int number = 1; number <= centre_count; number++) {
            const float *centre = centres + 3 * (ptrdiff_t)(number - 1);
            for (int i = 0; i < AT_ONCE; i++) {
                float dx = x[i] - centre[0], dy = y[i] - centre[1], dz = z[i] - centre[2];
                float squared = dx * dx + dy * dy + dz * dz;
                nearest[i] = max(nearest[i], number & -(squared < least[i]));
                least[i] = squared < least[i] ? squared : least[i];
            }
        }
        for (int i = 0; i < held; i++) labels[places[i]] = nearest[i];
    }
}

INLINE void label_all(const Regions *job) {
    ptrdiff_t count = job->pixels;
    for (ptrdiff_t row = 0; row < job->rows; row++)
        label(job->points + 3 * row * count, job->depth + row * count, count,
              job->centres + 3 * row * job->centre_count, job->centre_count, job->labels + row * count);
}

WITH_AVX2 static void vector_label_all(const Regions *job) { label_all(job); }

void vg_regions(const Regions *job) {
    if (uses_avx2(job->portable))
        vector_label_all(job);
    else
        label_all(job);
}

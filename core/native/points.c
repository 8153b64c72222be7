/* Depth maps as points. The vector form is this code, compiled for AVX2. */
#include <math.h>

#include "vector.h"

/* Sums are kept in this many lanes in every form, so that they round alike. */
enum { SUMS = 8 };

INLINE float coordinate(const float m[4], float x, float y, float depth) {
    return ((m[0] * x + m[2]) + m[1] * y) * depth + m[3];
}

/* Clears bits rather than branching, which compilers would not vectorise. */
INLINE float only_if(bool condition, float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    bits &= -(uint32_t)condition;
    memcpy(&value, &bits, sizeof bits);
    return value;
}

typedef struct {
    float rows[3][4];
} Matrix;

INLINE Matrix matrix_of(const DepthMaps *maps, ptrdiff_t line) {
    Matrix matrix;
    memcpy(&matrix, maps->matrices[line / maps->height], sizeof matrix);
    return matrix;
}

INLINE void unproject(const DepthMaps *maps, float scale, float *restrict points, float *restrict scaled,
                      uint8_t *restrict mask) {
    int width = maps->width;
    for (ptrdiff_t line = 0, at = 0; line < (ptrdiff_t)maps->count * maps->height; line++, at += width) {
        const float *restrict depth = maps->depth + at, y = (float)(line % maps->height) + 0.5f;
        Matrix matrix = matrix_of(maps, line);
        for (int x = 0; x < (points ? width : 0); x++) {
#pragma GCC unroll 3
            for (int axis = 0; axis < 3; axis++) {
                float value = coordinate(matrix.rows[axis], (float)x + 0.5f, y, depth[x]);
                points[3 * (at + x) + axis] = only_if(depth[x] > 0, value * scale);
            }
        }
        for (int x = 0; x < (scaled ? width : 0); x++) scaled[at + x] = depth[x] * scale;
        for (int x = 0; x < (mask ? width : 0); x++) mask[at + x] = depth[x] > 0;
    }
}

INLINE void measure(const DepthMaps *maps, const float *restrict depth, int step, float *restrict survey,
                    float *restrict distances, double totals[3]) {
    uint32_t largest = 0; /* Floats that are not negative are ordered as their bits are. */
    int width = maps->width;
    totals[0] = totals[1] = 0;
    for (ptrdiff_t line = 0; line < (ptrdiff_t)maps->count * maps->height; line++, depth += width) {
        Matrix matrix = matrix_of(maps, line);
        float y = (float)(line % maps->height) + 0.5f;
        int count = 0;
        for (int x = 0; x < width; x++) {
            float squares = 0;
#pragma GCC unroll 3
            for (int axis = 0; axis < 3; axis++) {
                float value = coordinate(matrix.rows[axis], (float)x + 0.5f, y, depth[x]);
                squares += value * value;
            }
            float distance = distances[x] = only_if(depth[x] > 0, sqrtf(squares));
            uint32_t bits;
            memcpy(&bits, &distance, sizeof bits);
            largest = bits > largest ? bits : largest;
            count += depth[x] > 0;
        }
        float sums[SUMS] = {0};
        int x = 0;
        for (; x + SUMS <= width; x += SUMS)
            for (int lane = 0; lane < SUMS; lane++) sums[lane] += distances[x + lane];
        for (; x < width; x++) sums[0] += distances[x];
        for (int lane = 0; lane < SUMS; lane++) totals[1] += sums[lane];
        totals[0] += count;
        for (x = (int)((step - line % maps->height * width % step) % step); x < width; x += step)
            *survey++ = distances[x];
    }
    float most;
    memcpy(&most, &largest, sizeof most);
    totals[2] = most;
}

WITH_AVX2 static void vector_unproject(const DepthMaps *maps, float scale, float *points, float *scaled,
                                       uint8_t *mask) {
    unproject(maps, scale, points, scaled, mask);
}

WITH_AVX2 static void vector_measure(const DepthMaps *maps, int step, float *survey, float *distances,
                                     double totals[3]) {
    measure(maps, maps->depth, step, survey, distances, totals);
}

void vg_unproject(const DepthMaps *maps, float scale, float *points, float *scaled, uint8_t *mask) {
    if (uses_avx2(maps->portable))
        vector_unproject(maps, scale, points, scaled, mask);
    else
        unproject(maps, scale, points, scaled, mask);
}

void vg_distances(const DepthMaps *maps, int step, float *survey, float *line, double totals[3]) {
    if (uses_avx2(maps->portable))
        vector_measure(maps, step, survey, line, totals);
    else
        measure(maps, maps->depth, step, survey, line, totals);
}

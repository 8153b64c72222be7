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

INLINE void unproject(DepthMap map, const float *restrict depth, float *restrict points) {
    for (int y = 0; y < map.height; y++, depth += map.width, points += 3 * map.width) {
        for (int x = 0; x < map.width; x++) {
#pragma GCC unroll 3
            for (int axis = 0; axis < 3; axis++) {
                float value = coordinate(map.matrix[axis], (float)x + 0.5f, (float)y + 0.5f, depth[x]);
                points[3 * (ptrdiff_t)x + axis] = only_if(depth[x] > 0, value * map.scale);
            }
        }
    }
}

INLINE void measure(DepthMap map, const float *restrict depth, float *restrict distances, double totals[3]) {
    uint32_t largest = 0; /* Floats that are not negative are ordered as their bits are. */
    totals[0] = totals[1] = 0;
    for (int y = 0; y < map.height; y++, depth += map.width, distances += map.width) {
        int count = 0;
        for (int x = 0; x < map.width; x++) {
            float squares = 0;
#pragma GCC unroll 3
            for (int axis = 0; axis < 3; axis++) {
                float value = coordinate(map.matrix[axis], (float)x + 0.5f, (float)y + 0.5f, depth[x]);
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
        for (; x + SUMS <= map.width; x += SUMS)
            for (int lane = 0; lane < SUMS; lane++) sums[lane] += distances[x + lane];
        for (; x < map.width; x++) sums[0] += distances[x];
        for (int lane = 0; lane < SUMS; lane++) totals[1] += sums[lane];
        totals[0] += count;
    }
    float most;
    memcpy(&most, &largest, sizeof most);
    totals[2] = most;
}

WITH_AVX2 static void vector_unproject(const DepthMap *map, float *points) { unproject(*map, map->depth, points); }

WITH_AVX2 static void vector_measure(const DepthMap *map, float *distances, double totals[3]) {
    measure(*map, map->depth, distances, totals);
}

void vg_unproject(const DepthMap *map, float *points) {
    if (uses_avx2(map->portable))
        vector_unproject(map, points);
    else
        unproject(*map, map->depth, points);
}

void vg_distances(const DepthMap *map, float *distances, double totals[3]) {
    if (uses_avx2(map->portable))
        vector_measure(map, distances, totals);
    else
        measure(*map, map->depth, distances, totals);
}

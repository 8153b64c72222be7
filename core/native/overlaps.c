/* How much of one view's points other cameras see. It has one form, since there are few points. */
#include <math.h>

#include "rasters.h"

/* As `distort` in core/lens.py. */
static void distort(const double lens[9], double *x, double *y) {
    double u = *x, v = *y, r2 = u * u + v * v, k1 = lens[0], k2 = lens[1], p1 = lens[2], p2 = lens[3], k3 = lens[4];
    double radial = (1 + r2 * (k1 + r2 * (k2 + r2 * k3))) / (1 + r2 * (lens[5] + r2 * (lens[6] + r2 * lens[7])));
    if (lens[8] > 0) {
        double radius = sqrt(r2 + 1e-20), angle = atan(radius), a2 = angle * angle;
        radial = angle * (1 + a2 * (k1 + a2 * (k2 + a2 * (k3 + a2 * lens[5])))) / radius;
    }
    *x = u * radial + 2 * p1 * u * v + p2 * (r2 + 2 * u * u);
    *y = v * radial + 2 * p2 * u * v + p1 * (r2 + 2 * v * v);
}

static Overlap overlap_with(const Overlaps *job, const double pose[3][4]) {
    Overlap found = {0};
    double side = (double)job->side, left = side, top = side, right = 0, bottom = 0;
    for (int64_t i = 0; i < job->count; i++) {
        const double *point = job->points[i];
        double a = point[0] - pose[0][3], b = point[1] - pose[1][3], c = point[2] - pose[2][3], local[3];
        for (int axis = 0; axis < 3; axis++) local[axis] = pose[0][axis] * a + pose[1][axis] * b + pose[2][axis] * c;
        if (!(local[2] > 0)) continue;
        double z = local[2], x = local[0] / z, y = local[1] / z;
        if (job->lens) distort(job->lens, &x, &y);
        x = job->fx * x + job->cx, y = job->fy * y + job->cy;
        if (!(x >= 0 && x < side && y >= 0 && y < side)) continue;
        found.inside++;
        found.agreeing += job->depth && fabs(job->depth[(int64_t)y * job->side + (int64_t)x] - z) < job->tolerance * z;
        left = x < left ? x : left, right = x > right ? x : right, top = y < top ? y : top,
        bottom = y > bottom ? y : bottom;
    }
    found.area = (right - left) * (bottom - top);
    return found;
}

void vg_overlaps(const Overlaps *job, const double (*poses)[3][4], int64_t count, Overlap *overlaps) {
    for (int64_t i = 0; i < count; i++) overlaps[i] = overlap_with(job, poses[i]);
}

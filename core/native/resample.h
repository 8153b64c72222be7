/* The resampler, and what it asks of a picture. */
#ifndef VIEWGRAIN_RESAMPLE_H
#define VIEWGRAIN_RESAMPLE_H

#include "form.h"

typedef struct {
    int left, top, right, bottom;
} Box;

typedef struct Picture Picture;

struct Picture {
    const Form *form;
    int width, height;
    int planes; /* 1 for grey, or 3. */
    /* Outside `content` every pixel is `fill`. Most of a render is empty, and needs no arithmetic. */
    Box content;
    uint8_t fill[3];
    /* Called once, before `read`, with a box (perhaps empty) around all that will be read. May be NULL. */
    Status (*prepare)(Picture *self, Box needed);
    /* Writes pixels `left` to `right` of row `y`, and perhaps up to LANES bytes more. */
    void (*read)(Picture *self, int y, int left, int right, uint8_t *const planes[3]);
};

Status draw(const Job *job, Picture *picture);

/* What `draw` does for the POINT filter. */
Status interpolate(const Job *job, Picture *picture);

#endif

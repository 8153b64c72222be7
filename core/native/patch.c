/* Pixels that are already decoded, as a picture for the resampler. */
#include <string.h>

#include "resample.h"

typedef struct {
    Picture picture;
    const Patch *patch;
    int32_t background;
} PatchPicture;

static void read_patch(Picture *picture, int y, int left, int right, uint8_t *const planes[3]) {
    const PatchPicture *self = (PatchPicture *)picture;
    const Patch *patch = self->patch;
    int from = clamp(patch->left, left, right), to = clamp(patch->right, from, right);
    if (y < patch->top || y >= patch->bottom) to = from;
    for (int c = 0; c < picture->planes && to - from < right - left; c++)
        memset(planes[c], picture->fill[c], (size_t)(right - left));
    if (from == to) return;
    const uint8_t *row = patch->memory + (y - patch->top) * patch->y_stride;
    uint8_t *const inside[3] = {planes[0] + (from - left), planes[1] + (from - left), planes[2] + (from - left)};
    picture->form->separate(row + (ptrdiff_t)(from - patch->left) * patch->channels, patch->channels, self->background,
                            to - from, inside);
}

Status vg_draw_patch(const Job *job, const Patch *patch) {
    int32_t background = patch->channels % 2 ? -1 : patch->background;
    PatchPicture self = {
        .picture = {.form = form_for(job),
                    .width = patch->width,
                    .height = patch->height,
                    .planes = patch->channels < 3 && background < 0 ? 1 : 3,
                    .content = {patch->left, patch->top, patch->right, patch->bottom},
                    .read = read_patch},
        .patch = patch,
        .background = background,
    };
    for (int c = 0; c < 3 && background >= 0; c++) self.picture.fill[c] = (uint8_t)(background >> 8 * c);
    return draw(job, &self.picture);
}

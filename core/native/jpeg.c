/* A region of a baseline JPEG, as a picture for the resampler.
 *
 * The units under the region are decoded into planes of Y, Cb and Cr, and the others are skimmed. Chroma is upsampled
 * and colour converted a row at a time, as the resampler asks.
 */
#include "jpeg.h"

#include <stdlib.h>
#include <string.h>

#include "resample.h"

enum {
    FIRST_RESTART = 0xD0,
    END_OF_IMAGE = 0xD9,
    /* Zero bits repeat a table's first symbol. Unless that ends a block, no picture has this many in a row. */
    BLANK_BYTES = 64,
    /* Room before and after a plane's rows, for the copy of an edge sample and for whole vectors. */
    MARGIN = LANES,
};

typedef struct {
    int side; /* Of a block, once decoded. */
    uint8_t *samples;
    ptrdiff_t stride;
    BlockPair *pairs; /* One row of units: a row of `pairs_across` for each block down. */
    int pairs_across;
} Plane;

typedef struct {
    Picture picture;
    Header header;
    bool trusted;
    int unit_width, unit_height; /* In decoded pixels. */
    int chroma_x, chroma_y;      /* Decoded pixels per chroma sample: 1 or 2. */
    int chroma_width, chroma_height;
    bool interpolates; /* Otherwise chroma samples are repeated. */
    Box units;         /* Those that are decoded. */
    Plane plane[3];
    uint8_t *chroma_rows[2];

    Scan scan;
    const uint8_t *stored, *stored_end; /* What is left of the file. */
    uint8_t *interval;                  /* Room for the longest interval that the file can hold. */
    int intervals_begun, interval_units, all_units;
    int position; /* The next unit. */

    uint8_t *memory;
    Code *codes;
} Jpeg;

static int divide_up(int value, int divisor) { return (value + divisor - 1) / divisor; }

/* Moves past the next interval and its marker, and copies it to `out` without its stuffed zeros, unless that is NULL.
 * Returns its length, or -1 if the marker is not the expected one. */
static ptrdiff_t unstuff(Jpeg *self, uint8_t *out) {
    int number = self->intervals_begun++;
    bool is_last = number == (self->all_units - 1) / self->interval_units;
    for (ptrdiff_t length = 0;;) {
        const uint8_t *from = self->stored, *found = memchr(from, 0xFF, (size_t)(self->stored_end - from));
        ptrdiff_t plain = (found ? found : self->stored_end) - from;
        if (out) memcpy(out + length, from, (size_t)plain + (found != NULL));
        length += plain;
        if (!found || found + 1 == self->stored_end) return is_last ? length : -1; /* Some files lack the marker. */
        self->stored = found + 2;
        if (found[1]) return found[1] == (is_last ? END_OF_IMAGE : FIRST_RESTART + number % 8) ? length : -1;
        length++;
    }
}

static bool begin_interval(Jpeg *self) {
    ptrdiff_t length = unstuff(self, self->interval);
    Scan *scan = &self->scan;
    scan->next = self->interval, scan->end = self->interval + (length < 0 ? 0 : length);
    scan->bits = 0, scan->count = 0;
    memset(scan->dc, 0, sizeof scan->dc);
    return length >= 0;
}

static bool has_read_a_blank(const Jpeg *self) {
    static const uint8_t zeros[BLANK_BYTES];
    const Scan *scan = &self->scan;
    if (self->trusted || scan->block[0].ac->one[0] & ENDS_BLOCK) return false;
    ptrdiff_t read = scan->next - self->interval - (scan->count + 7) / 8, length = scan->end - self->interval;
    for (ptrdiff_t at = 0; at + BLANK_BYTES <= (read < length ? read : length); at += BLANK_BYTES)
        if (!memcmp(self->interval + at, zeros, 8) && !memcmp(self->interval + at, zeros, BLANK_BYTES)) return true;
    return false;
}

/* Reads on to unit `target`. With `keeps`, the units go into the planes' pairs. */
static Status advance(Jpeg *self, int target, bool keeps) {
    const Form *form = self->picture.form;
    Scan *scan = &self->scan;
    for (int place = 0; self->position < target;) {
        int done = self->position % self->interval_units;
        int end = min(self->position - done + self->interval_units, self->all_units);
        int count = min(end, target) - self->position;
        self->position += count;
        if (self->trusted && !keeps && self->position == end) {
            if (!done && unstuff(self, NULL) < 0) return IRREGULAR;
            continue;
        }
        if (!done && !begin_interval(self)) return IRREGULAR;
        bool is_regular = keeps ? form->decode(scan, place, count) : form->skim(scan, count);
        place += count;
        if (is_regular && (self->position < end || self->trusted)) continue;
        if (has_read_a_blank(self)) return BLANKED;
        if (!is_regular || (scan->end - scan->next) * 8 + scan->count >= 8) return IRREGULAR;
    }
    return DONE;
}

static void transform_row(Jpeg *self, int row) {
    const Form *form = self->picture.form;
    for (int c = 0; c < self->header.components; c++) {
        const Component *component = &self->header.component[c];
        const Plane *plane = &self->plane[c];
        for (int y = 0; y < component->down; y++) {
            BlockPair *pairs = plane->pairs + y * plane->pairs_across;
            uint8_t *out = plane->samples + (row * component->down + y) * plane->side * plane->stride;
            if (plane->side == 8)
                form->idct(pairs, plane->pairs_across, &component->quantisation, out, plane->stride);
            else
                form->reduced_idct(pairs, plane->pairs_across, &component->quantisation, plane->side, out,
                                   plane->stride);
        }
    }
}

/* At the picture's sides, interpolation takes the edge sample twice. */
static void repeat_edges(Jpeg *self) {
    for (int c = 1; c < 3; c++) {
        const Plane *plane = &self->plane[c];
        int width = min(self->units.right * plane->side, self->chroma_width) - self->units.left * plane->side;
        for (int y = 0; y < (self->units.bottom - self->units.top) * plane->side; y++) {
            uint8_t *row = plane->samples + y * plane->stride;
            row[-1] = row[0], row[width] = row[width - 1];
        }
    }
}

/* Gives each buffer its place in `memory`, the zeroed ones first. Returns the total size, which is all that
 * it computes if `memory` is NULL. */
static size_t lay_out(Jpeg *self, uint8_t *memory, size_t *zeroed) {
    size_t size = 0;
#define PLACE(pointer, bytes) \
    ((pointer) = memory ? (void *)(memory + size) : NULL, size += ((size_t)(bytes) + LANES - 1) / LANES * LANES)
    int across = self->units.right - self->units.left, down = self->units.bottom - self->units.top;
    for (int c = 0; c < self->header.components; c++) {
        Plane *plane = &self->plane[c];
        plane->pairs_across = divide_up(across * self->header.component[c].across, 2);
        PLACE(plane->pairs, (size_t)(plane->pairs_across * self->header.component[c].down) * sizeof(BlockPair));
    }
    *zeroed = size;
    PLACE(self->codes, 2 * (size_t)self->header.components * sizeof(Code));
    for (int c = 0; c < self->header.components; c++) {
        Plane *plane = &self->plane[c];
        plane->stride = round_up(2 * plane->pairs_across * plane->side, LANES) + MARGIN;
        size += MARGIN;
        PLACE(plane->samples, plane->stride * down * self->header.component[c].down * plane->side + MARGIN);
    }
    for (int c = 0; c < 2; c++) PLACE(self->chroma_rows[c], across * self->unit_width + 2 * LANES);
    PLACE(self->interval, self->stored_end - self->stored + OVERRUN_BYTES);
#undef PLACE
    return size;
}

static bool describe_blocks(Jpeg *self) {
    const Code *codes[2] = {0};
    for (int c = 0; c < self->header.components; c++) {
        const Component *component = &self->header.component[c];
        for (int is_dc = 0; is_dc < 2; is_dc++) {
            if (c && (is_dc ? component->dc == component[-1].dc : component->ac == component[-1].ac)) continue;
            Code *code = &self->codes[2 * c + is_dc];
            if (!build_code(is_dc ? component->dc : component->ac, is_dc, code)) return false;
            codes[is_dc] = code;
        }
        for (int y = 0; y < component->down; y++) {
            BlockPair *row = self->plane[c].pairs + y * self->plane[c].pairs_across;
            for (int x = 0; x < component->across; x++)
                self->scan.block[self->scan.blocks++] = (Block){codes[1], codes[0], c, row, component->across, x};
        }
    }
    return true;
}

static Status decode_region(Picture *picture, Box needed) {
    Jpeg *self = (Jpeg *)picture;
    int across = divide_up(picture->width, self->unit_width), down = divide_up(picture->height, self->unit_height);
    self->all_units = across * down;
    self->interval_units = self->header.restart_interval ? self->header.restart_interval : self->all_units;
    if (needed.right) {
        int x = self->chroma_x - 1, y = self->chroma_y - 1; /* Interpolation looks one sample further. */
        self->units = (Box){max(needed.left - x, 0) / self->unit_width, max(needed.top - y, 0) / self->unit_height,
                            min(divide_up(needed.right + x, self->unit_width), across),
                            min(divide_up(needed.bottom + y, self->unit_height), down)};
    }
    /* A block takes at least two bits, so a small file that claims a large picture is declined before allocating. */
    if (self->all_units / 4 > self->stored_end - self->stored) return IRREGULAR;

    size_t zeroed;
    if (!(self->memory = malloc(lay_out(self, NULL, &zeroed) + LANES))) return NO_MEMORY;
    uint8_t *aligned = self->memory + -(uintptr_t)self->memory % LANES;
    lay_out(self, aligned, &zeroed);
    memset(aligned, 0, zeroed);
    if (!describe_blocks(self)) return IRREGULAR;

    Status status = DONE;
    for (int row = self->units.top; row < self->units.bottom; row++) {
        if ((status = advance(self, row * across + self->units.left, false))) return status;
        if ((status = advance(self, row * across + self->units.right, true))) return status;
        transform_row(self, row - self->units.top);
    }
    if (self->interpolates) repeat_edges(self);
    return self->trusted ? DONE : advance(self, self->all_units, false);
}

/* The chroma of pixels `left` to `right` of row `y`. */
static const uint8_t *chroma_row(const Jpeg *self, int c, int y, int left, int right) {
    const Plane *plane = &self->plane[c];
    int first = left / self->chroma_x, near = y / self->chroma_y;
    const uint8_t *samples = plane->samples + (near - self->units.top * plane->side) * plane->stride +
                             (first - self->units.left * plane->side);
    if (self->chroma_x == 1) return samples;

    uint8_t *out = self->chroma_rows[c - 1];
    int count = divide_up(right, 2) - first;
    if (!self->interpolates) {
        for (int x = 0; x < 2 * count; x++) out[x] = samples[x / 2];
    } else if (self->chroma_y == 1) {
        self->picture.form->upsample(samples, samples, count, 4, 8, out);
    } else {
        int far = clamp(y % 2 ? near + 1 : near - 1, 0, self->chroma_height - 1);
        self->picture.form->upsample(samples, samples + (far - near) * plane->stride, count, 8, 7, out);
    }
    return out + left % 2;
}

static void read_jpeg(Picture *picture, int y, int left, int right, uint8_t *const planes[3]) {
    const Jpeg *self = (Jpeg *)picture;
    const uint8_t *luma = self->plane[0].samples + (y - self->units.top * self->unit_height) * self->plane[0].stride +
                          (left - self->units.left * self->unit_width);
    if (picture->planes == 1)
        memcpy(planes[0], luma, (size_t)(right - left));
    else
        picture->form->to_rgb(luma, chroma_row(self, 1, y, left, right), chroma_row(self, 2, y, left, right),
                              right - left, planes);
}

Status vg_draw_jpeg(const Job *job, const uint8_t *data, size_t size, int factor, int trusted) {
    Jpeg self = {.trusted = trusted, .stored_end = data + size};
    if (!read_header(data, size, &self.header)) return IRREGULAR;
    self.stored = self.header.scan;
    int width = divide_up(self.header.width, factor), height = divide_up(self.header.height, factor);
    self.picture = (Picture){.form = form_for(job),
                             .width = width,
                             .height = height,
                             .planes = self.header.components,
                             .content = {0, 0, width, height},
                             .prepare = decode_region,
                             .read = read_jpeg};

    /* These choices are libjpeg's. At a reduced size it decodes 4:2:0 chroma larger instead of upsampling it. */
    const Component *luma = &self.header.component[0];
    int side = self.plane[0].side = 8 / factor;
    int chroma_side = self.plane[1].side = self.plane[2].side = luma->down == 2 && factor > 1 ? 2 * side : side;
    self.unit_width = luma->across * side, self.unit_height = luma->down * side;
    self.chroma_x = self.unit_width / chroma_side, self.chroma_y = self.unit_height / chroma_side;
    self.chroma_width = divide_up(width, self.chroma_x), self.chroma_height = divide_up(height, self.chroma_y);
    self.interpolates = self.chroma_x == 2 && side > 1 && self.chroma_width > 2;

    Status status = draw(job, &self.picture);
    free(self.memory);
    return status;
}

void vg_draw_jpegs(int count, const Job *const *jobs, const uint8_t *const *files, const JpegOptions *options,
                   uint8_t *statuses) {
    for (int i = 0; i < count; i++, options++) {
        size_t size = (size_t)options->size;
        statuses[i] = (uint8_t)vg_draw_jpeg(jobs[i], files[i], size, options->factor, options->trusted);
    }
}

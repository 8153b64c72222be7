/* A region of a baseline JPEG, as a picture for the resampler.
 *
 * The units under the region are decoded into planes of Y, Cb and Cr, and the others are skimmed. Chroma is upsampled
 * and colour converted a row at a time, as the resampler asks.
 */
#include "jpeg.h"

#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "resample.h"

enum {
    FIRST_RESTART = 0xD0,
    END_OF_IMAGE = 0xD9,
    /* Zero bits repeat a table's first symbol. Unless that ends a block, no picture has this many in a row. */
    BLANK_BYTES = 64,
    /* So that a position in bits fits 32 bits, even with a fence in place of each marker of two bytes. */
    LONGEST_SCAN = 1 << 27,
    /* Room before and after a plane's rows, for the copy of an edge sample and for whole vectors. */
    MARGIN = LANES,
};

typedef struct {
    int side; /* Of a block, once decoded. */
    uint8_t *samples;
    ptrdiff_t stride;
    int pairs_across;
} Plane;

struct Reused {
    Header header; /* Of the file that the scan's machine was built for. It has no components if there is none. */
    Scan scan;
};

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

    Reused *reused;
    Scan *scan;
    int16_t *blocks;                    /* One row of units, and one unit more to complete a pair. */
    const uint8_t *stored, *stored_end; /* What is left of the file. */
    uint8_t *data;                      /* The intervals that will be read, each with its fence. */
    uint32_t *starts;                   /* Where each of them starts in `data`, and then where they end. */
    int intervals, intervals_begun;     /* Of those. */
    int interval_units, units_across, all_units;
    int position; /* The next unit. */

    uint8_t *memory;
} Jpeg;

static int divide_up(int value, int divisor) { return (value + divisor - 1) / divisor; }

/* Moves past interval `number` and its marker, and copies it to `out` without its stuffed zeros, unless that is NULL.
 * Returns its length, or -1 if the marker is not the expected one. */
static ptrdiff_t unstuff(Jpeg *self, int number, uint8_t *out) {
    bool is_last = (number + 1) * self->interval_units >= self->all_units;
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

/* The first unit from `unit` on that is decoded, or else `all_units`. */
static int next_decoded(const Jpeg *self, int unit) {
    int row = unit / self->units_across, column = unit % self->units_across;
    if (row < self->units.top || column >= self->units.right) row = max(row + 1, self->units.top), column = 0;
    return row < self->units.bottom ? row * self->units_across + max(column, self->units.left) : self->all_units;
}

/* Fills `data`, as far as the markers are right. */
static void gather_intervals(Jpeg *self) {
    uint8_t *out = self->data;
    self->starts[0] = 0;
    for (int number = 0, unit = 0, wanted = -1; unit < self->all_units; number++) {
        if (wanted < unit) wanted = self->trusted ? next_decoded(self, unit) : unit;
        if (wanted == self->all_units) break;
        unit += self->interval_units;
        ptrdiff_t length = unstuff(self, number, wanted < unit ? out : NULL);
        if (length < 0) break;
        if (wanted >= unit) continue;
        memset(out += length, 0xFF, FENCE);
        out[FENCE] = 0, out += FENCE + 1;
        self->starts[++self->intervals] = (uint32_t)(out - self->data);
    }
    memset(out, 0, OVERRUN_BYTES);
    self->scan->data = self->data, self->scan->size = 8 * self->starts[self->intervals];
}

static bool begin_interval(Jpeg *self) {
    if (self->intervals_begun == self->intervals) return false;
    Scan *scan = self->scan;
    size_t start = 8 * (size_t)self->starts[self->intervals_begun++], position = 0;
    while (position < start) { /* Padding, which a trusted file may have, can stop a reader before the fence does. */
        self->picture.form->skim(scan, INT_MAX, false);
        position = position_of(scan->trail, scan->at) + (scan->trail->tokens[scan->at] & LENGTH_MASK);
        scan->at++;
    }
    memset(scan->dc, 0, sizeof scan->dc);
    return position == start;
}

/* The bits of the current interval that are still to be read. It is negative if they did not suffice. */
static int64_t bits_left(const Jpeg *self) {
    int64_t end = self->starts[self->intervals_begun] - (FENCE + 1);
    return 8 * end - (int64_t)position_of(self->scan->trail, self->scan->at);
}

static bool has_read_a_blank(const Jpeg *self) {
    static const uint8_t zeros[BLANK_BYTES];
    if (self->trusted || search_code(&self->scan->machine.codes[1], 0) >> NODE_AT == END_CODE) return false;
    int64_t read = self->starts[self->intervals_begun] - (FENCE + 1);
    if (bits_left(self) > 0) read -= (bits_left(self) + 7) / 8;
    for (int64_t at = self->starts[self->intervals_begun - 1]; at + BLANK_BYTES <= read; at += BLANK_BYTES)
        if (!memcmp(self->data + at, zeros, 8) && !memcmp(self->data + at, zeros, BLANK_BYTES)) return true;
    return false;
}

/* Reads on to unit `target`. The units go into `blocks`, unless that is NULL. */
static Status advance(Jpeg *self, int target, int16_t *blocks) {
    const Form *form = self->picture.form;
    Scan *scan = self->scan;
    while (self->position < target) {
        int done = self->position % self->interval_units;
        int end = min(self->position - done + self->interval_units, self->all_units);
        int count = min(end, target) - self->position;
        self->position += count;
        if (self->trusted && !blocks && self->position == end) continue;
        if (!done && !begin_interval(self)) return IRREGULAR;
        bool is_regular = blocks ? form->decode(scan, count, blocks) : form->skim(scan, count, self->position < end);
        if (blocks) blocks += 64 * scan->blocks * count;
        if (is_regular && (self->position < end || self->trusted)) continue;
        if (has_read_a_blank(self)) return BLANKED;
        if (!is_regular || bits_left(self) < 0 || bits_left(self) >= 8) return IRREGULAR;
    }
    return DONE;
}

static void transform_row(Jpeg *self, int row) {
    const Form *form = self->picture.form;
    const int16_t *first = self->blocks;
    ptrdiff_t unit = 64 * self->scan->blocks;
    for (int c = 0; c < self->header.components; c++) {
        const Component *component = &self->header.component[c];
        const Plane *plane = &self->plane[c];
        for (int y = 0; y < component->down; y++, first += 64 * component->across) {
            Pairs pairs = component->across == 2 ? (Pairs){first, 64, unit, plane->pairs_across}
                                                 : (Pairs){first, unit, 2 * unit, plane->pairs_across};
            uint8_t *out = plane->samples + (row * component->down + y) * plane->side * plane->stride;
            if (plane->side == 8)
                form->idct(pairs, &component->quantisation, out, plane->stride);
            else
                form->reduced_idct(pairs, &component->quantisation, plane->side, out, plane->stride);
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

/* Gives each buffer its place in `memory`. Returns the total size, and only that if `memory` is NULL. */
static size_t lay_out(Jpeg *self, uint8_t *memory) {
    size_t size = 0;
#define PLACE(pointer, bytes) \
    ((pointer) = memory ? (void *)(memory + size) : NULL, size += ((size_t)(bytes) + LANES - 1) / LANES * LANES)
    int across = self->units.right - self->units.left, down = self->units.bottom - self->units.top;
    PLACE(self->blocks, (size_t)(across + 1) * MOST_BLOCKS * 64 * sizeof *self->blocks);
    for (int c = 0; c < self->header.components; c++) {
        Plane *plane = &self->plane[c];
        plane->pairs_across = divide_up(across * self->header.component[c].across, 2);
        plane->stride = round_up(2 * plane->pairs_across * plane->side, LANES) + MARGIN;
        size += MARGIN;
        PLACE(plane->samples, plane->stride * down * self->header.component[c].down * plane->side + MARGIN);
    }
    for (int c = 0; c < 2; c++) PLACE(self->chroma_rows[c], across * self->unit_width + 2 * LANES);
    size_t intervals = (size_t)divide_up(self->all_units, self->interval_units);
    PLACE(self->starts, (intervals + 1) * sizeof *self->starts);
    PLACE(self->data, (size_t)(self->stored_end - self->stored) + intervals * (FENCE + 1) + OVERRUN_BYTES);
#undef PLACE
    return size;
}

static bool begin_scan(Jpeg *self) {
    Reused *reused = self->reused;
    Scan *scan = self->scan = &reused->scan;
    if (!have_same_codes(&self->header, &reused->header)) {
        reused->header.components = 0;
        if (!build_machine(&self->header, &scan->machine)) return false;
        reused->header = self->header;
    }
    gather_intervals(self);
    scan->luma_blocks = self->header.component[0].across * self->header.component[0].down;
    scan->blocks = scan->luma_blocks + self->header.components - 1;
    scan->bridge.count = 0, scan->bridge.reader = (Reader){0, BETWEEN_UNITS};
    scan->trail = &scan->bridge, scan->at = 0, scan->ahead = READERS, scan->longest_share = 6 * MOST_TOKENS;
    return true;
}

static Status decode_region(Picture *picture, Box needed) {
    Jpeg *self = (Jpeg *)picture;
    int across = divide_up(picture->width, self->unit_width), down = divide_up(picture->height, self->unit_height);
    self->units_across = across, self->all_units = across * down;
    self->interval_units = self->header.restart_interval ? self->header.restart_interval : self->all_units;
    if (needed.right) {
        int x = self->chroma_x - 1, y = self->chroma_y - 1; /* Interpolation looks one sample further. */
        self->units = (Box){max(needed.left - x, 0) / self->unit_width, max(needed.top - y, 0) / self->unit_height,
                            min(divide_up(needed.right + x, self->unit_width), across),
                            min(divide_up(needed.bottom + y, self->unit_height), down)};
    }
    /* A block takes at least two bits, so a small file that claims a large picture is declined before allocating. */
    if (self->all_units / 4 > self->stored_end - self->stored) return IRREGULAR;
    if (self->stored_end - self->stored > LONGEST_SCAN) return IRREGULAR;

    if (!(self->memory = malloc(lay_out(self, NULL) + LANES))) return NO_MEMORY;
    lay_out(self, self->memory + -(uintptr_t)self->memory % LANES);
    if (!begin_scan(self)) return IRREGULAR;

    Status status = DONE;
    size_t blocks = (size_t)((self->units.right - self->units.left + 1) * self->scan->blocks);
    for (int row = self->units.top; row < self->units.bottom; row++) {
        if ((status = advance(self, row * across + self->units.left, NULL))) return status;
        memset(self->blocks, 0, blocks * 64 * sizeof *self->blocks);
        if ((status = advance(self, row * across + self->units.right, self->blocks))) return status;
        transform_row(self, row - self->units.top);
    }
    if (self->interpolates) repeat_edges(self);
    return self->trusted ? DONE : advance(self, self->all_units, NULL);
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

Status draw_jpeg_with(Reused **reused, const Job *job, const uint8_t *data, size_t size, int factor, int trusted) {
    if (!*reused) {
        if (!(*reused = malloc(sizeof **reused))) return NO_MEMORY;
        (*reused)->header.components = 0;
    }
    Jpeg self = {.trusted = trusted, .stored_end = data + size, .reused = *reused};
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

Status vg_draw_jpeg(const Job *job, const uint8_t *data, size_t size, int factor, int trusted) {
    Reused *reused = NULL;
    Status status = draw_jpeg_with(&reused, job, data, size, factor, trusted);
    free(reused);
    return status;
}

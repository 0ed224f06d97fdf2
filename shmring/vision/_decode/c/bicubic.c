/* An antialiased bicubic resize: along the rows, then down the columns, rounding after each.
 *
 * It gives exactly Pillow's pixels, since Pillow does the work where this is not built.
 *
 * Vector instructions suit the pass down the columns, in which a whole row has one weight. So the
 * other pass turns a strip of rows into columns, does the same, and turns the result back.
 */

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "native.h"
#include "transpose.h"

#define WEIGHT_BITS 22
#define HALF (1 << (WEIGHT_BITS - 1))
/* The bytes that are weighed at once, which are also the rows of a strip. */
#define RUN 32

/* Output `i` is a weighted sum of `count[i]` inputs, from `first[i]` on. */
typedef struct {
    int *first, *count;
    int32_t *weights; /* `most` for each output. */
    int most;
} Taps;

static double cubic(double distance) {
    double x = fabs(distance);
    if (x < 1)
        return (1.5 * x - 2.5) * x * x + 1;
    return x < 2 ? -0.5 * (((x - 5) * x + 8) * x - 4) : 0;
}

static int make_taps(Taps *taps, int inputs, float start, float end, int outputs) {
    double step = (double)(end - start) / outputs;
    double reach = 2 * fmax(step, 1), narrowing = 1 / fmax(step, 1);
    taps->most = 2 * (int)ceil(reach) + 1;
    taps->first = calloc(outputs, sizeof(int));
    taps->count = calloc(outputs, sizeof(int));
    taps->weights = calloc((size_t)outputs * taps->most, sizeof(int32_t));
    if (!taps->first || !taps->count || !taps->weights)
        return -1;
    for (int i = 0; i < outputs; i++) {
        double centre = start + (i + 0.5) * step, total = 0;
        int first = (int)(centre - reach + 0.5), stop = (int)(centre + reach + 0.5);
        taps->first[i] = first = first < 0 ? 0 : first;
        taps->count[i] = (stop < inputs ? stop : inputs) - first;
        for (int k = 0; k < taps->count[i]; k++)
            total += cubic((first + k - centre + 0.5) * narrowing);
        for (int k = 0; k < taps->count[i]; k++) {
            double weight = cubic((first + k - centre + 0.5) * narrowing) / total;
            weight *= 1 << WEIGHT_BITS;
            taps->weights[(size_t)i * taps->most + k] = weight < 0 ? weight - 0.5 : weight + 0.5;
        }
    }
    return 0;
}

static void free_taps(Taps taps) {
    free(taps.first);
    free(taps.count);
    free(taps.weights);
}

typedef uint32_t Words __attribute__((vector_size(RUN)));
typedef int32_t Sums __attribute__((vector_size(RUN)));

/* Write RUN weighted sums of `count` inputs, which lie `stride` bytes apart. The bytes are loaded
 * four to a word, and each of those four has sums of its own. */
ALWAYS_INLINE void weigh_run(const uint8_t *inputs, ptrdiff_t stride, const int32_t *weights,
                             int count, uint8_t *outputs) {
    Sums sums[4];
    for (int byte = 0; byte < 4; byte++)
        sums[byte] = (Sums){0} + HALF;
    for (int k = 0; k < count; k++) {
        Words words;
        memcpy(&words, inputs + k * stride, RUN);
        for (int byte = 0; byte < 4; byte++)
            sums[byte] += (Sums)(words >> 8 * byte & 255) * weights[k];
    }
    Words words = {0};
    for (int byte = 0; byte < 4; byte++) {
        Sums levels = sums[byte] >> WEIGHT_BITS;
        for (int word = 0; word < RUN / 4; word++)
            levels[word] = levels[word] < 0 ? 0 : levels[word] > 255 ? 255 : levels[word];
        words |= (Words)levels << 8 * byte;
    }
    memcpy(outputs, &words, RUN);
}

/* `scratch` has room for a strip of each image, turned. */
WITH_AVX2 static void resize_rows(Image source, Taps taps, Image target, uint8_t *scratch) {
    int in = 3 * source.width, out = 3 * target.width;
    uint8_t *inputs = scratch, *outputs = scratch + (size_t)RUN * in;
    for (int y = 0; y < source.height; y += RUN) {
        int rows = source.height - y < RUN ? source.height - y : RUN;
        transpose(source.pixels + y * source.stride, source.stride, rows, in, inputs, RUN);
        for (size_t x = 0; x < (size_t)target.width; x++)
            for (int channel = 0; channel < 3; channel++)
                weigh_run(inputs + RUN * (3 * (size_t)taps.first[x] + channel), 3 * RUN,
                          taps.weights + x * taps.most, taps.count[x],
                          outputs + RUN * (3 * x + channel));
        transpose(outputs, RUN, out, rows, target.pixels + y * target.stride, target.stride);
    }
}

/* RUN bytes may be read beyond the end of a row of `source`, and written so in `row`. */
WITH_AVX2 static void resize_columns(Image source, Taps taps, Image target, uint8_t *row) {
    size_t length = 3 * (size_t)target.width;
    for (int y = 0; y < target.height; y++) {
        const uint8_t *inputs = source.pixels + taps.first[y] * source.stride;
        for (size_t at = 0; at < length; at += RUN)
            weigh_run(inputs + at, source.stride, taps.weights + (size_t)y * taps.most,
                      taps.count[y], row + at);
        memcpy(target.pixels + y * target.stride, row, length);
    }
}

int resize_bicubic(Image source, const float box[4], Image target) {
    Taps across = {0}, down = {0};
    Image between = {NULL, target.width, source.height, 3, 3 * (ptrdiff_t)target.width};
    between.pixels = malloc(between.stride * between.height + RUN);
    uint8_t *scratch = calloc(3 * ((size_t)source.width + target.width), RUN);
    int failed = !between.pixels || !scratch ||
                 make_taps(&across, source.width, box[0], box[2], target.width) ||
                 make_taps(&down, source.height, box[1], box[3], target.height);
    if (!failed) {
        resize_rows(source, across, between, scratch);
        resize_columns(between, down, target, scratch);
    }
    free_taps(across);
    free_taps(down);
    free(scratch);
    free(between.pixels);
    return failed ? -1 : 0;
}

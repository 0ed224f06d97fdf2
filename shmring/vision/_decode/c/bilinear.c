/* A bilinear resize with AVX2, which can mirror as it goes.
 *
 * It does the arithmetic of OpenCV's INTER_LINEAR for bytes, since OpenCV does the work where this
 * cannot: weights of 11 bits, and sums along a row that keep 15.
 */

#include "native.h"

#ifdef __x86_64__

#include <immintrin.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#define AVX2 __attribute__((target("avx2")))
#define ONE 2048
#define ROWS_AHEAD 3

/* An output lies between the inputs `first` and `second`. */
typedef struct {
    int first, second;
    int16_t weights[2];
} Pair;

/* What four adjacent output pixels need of a row. Each has eight bytes loaded from its offset.
 * `picks` then lays each channel's two values beside one another, as `weights` are laid. */
typedef struct {
    int8_t picks[2][32];
    int16_t weights[2][16];
    int offsets[4];
} Group;

AVX2 static inline Pair pair_at(int output, int inputs, int outputs, int is_column) {
    float place = (float)((output + 0.5) * (1 / ((double)outputs / inputs)) - 0.5);
    int first = (int)floorf(place);
    float share = is_column && (first < 0 || first >= inputs - 1) ? 0 : place - first;
    int second = first + 1 < inputs ? first + 1 : inputs - 1;
    first = first < 0 ? 0 : first < inputs ? first : inputs - 1;
    return (Pair){first, second, {lrintf((1 - share) * ONE), lrintf(share * ONE)}};
}

AVX2 static void plan_columns(Group *groups, int count, int inputs, int outputs, int mirrored) {
    for (int x = 0; x < 4 * count; x++) {
        int column = x < outputs ? x : outputs - 1;
        Pair pair = pair_at(mirrored ? outputs - 1 - column : column, inputs, outputs, 1);
        /* No load may pass the row's end. */
        int offset = 3 * pair.first + 8 <= 3 * inputs ? 3 * pair.first : 3 * inputs - 8;
        Group *group = groups + x / 4;
        int odd = x % 2, lane = x % 4 / 2;
        int8_t *picks = group->picks[odd] + 16 * lane;
        group->offsets[x % 4] = offset;
        memset(picks, -1, 16); /* It picks a zero. */
        for (int channel = 0; channel < 3; channel++) {
            picks[4 * channel] = 8 * odd + 3 * pair.first + channel - offset;
            picks[4 * channel + 2] = 8 * odd + 3 * pair.second + channel - offset;
            memcpy(group->weights[odd] + 8 * lane + 2 * channel, pair.weights, 4);
        }
    }
}

AVX2 static inline __m128i load_two(const uint8_t *row, const int *offsets) {
    return _mm_unpacklo_epi64(_mm_loadl_epi64((const __m128i *)(row + offsets[0])),
                              _mm_loadl_epi64((const __m128i *)(row + offsets[1])));
}

AVX2 static inline __m256i weigh(__m256i bytes, const Group *group, int odd) {
    __m256i values = _mm256_shuffle_epi8(bytes, _mm256_loadu_si256((const void *)group->picks[odd]));
    __m256i weights = _mm256_loadu_si256((const void *)group->weights[odd]);
    return _mm256_srai_epi32(_mm256_madd_epi16(values, weights), 4);
}

/* `sums` gets four values for each pixel, of which the last is 0. */
AVX2 static void resize_row(const uint8_t *row, const Group *groups, int count, __m256i *sums) {
    for (int i = 0; i < count; i++) {
        const int *offsets = groups[i].offsets;
        __m256i bytes = _mm256_set_m128i(load_two(row, offsets + 2), load_two(row, offsets));
        __m256i even = weigh(bytes, groups + i, 0), odd = weigh(bytes, groups + i, 1);
        _mm256_storeu_si256(sums + i, _mm256_packs_epi32(even, odd));
    }
}

/* A cached image comes from main memory, and the CPU cannot foresee where a crop's next row is. */
static inline __attribute__((always_inline)) void prefetch_rows(Image source, Pair pair) {
    for (size_t at = 0; at < 3 * (size_t)source.width; at += 64) {
        __builtin_prefetch(source.pixels + pair.first * source.stride + at);
        __builtin_prefetch(source.pixels + pair.second * source.stride + at);
    }
}

/* It writes up to 16 bytes from each group's start. */
AVX2 static void blend_rows(__m256i *const sums[2], Pair pair, int count, uint8_t *row) {
    __m256i upper = _mm256_set1_epi16(pair.weights[0]), lower = _mm256_set1_epi16(pair.weights[1]);
    __m128i without_fourths = _mm_setr_epi8(0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, 0, 0, 0, 0);
    for (int i = 0; i < count; i++) {
        __m256i total = _mm256_add_epi16(_mm256_mulhi_epi16(_mm256_loadu_si256(sums[0] + i), upper),
                                         _mm256_mulhi_epi16(_mm256_loadu_si256(sums[1] + i), lower));
        total = _mm256_srai_epi16(_mm256_add_epi16(total, _mm256_set1_epi16(2)), 2);
        __m128i levels =
            _mm_packus_epi16(_mm256_castsi256_si128(total), _mm256_extracti128_si256(total, 1));
        _mm_storeu_si128((__m128i *)(row + 12 * (size_t)i), _mm_shuffle_epi8(levels, without_fourths));
    }
}

AVX2 static int resize(Image source, int mirrored, Image target) {
    int count = (target.width + 3) / 4;
    Group *groups = calloc(count, sizeof(Group));
    __m256i *scratch = malloc(3 * (size_t)count * sizeof(__m256i));
    if (groups && scratch) {
        plan_columns(groups, count, source.width, target.width, mirrored);
        /* Two source rows are kept resized: an even one and an odd one. */
        int kept[2] = {-1, -1};
        uint8_t *row = (uint8_t *)(scratch + 2 * (size_t)count);
        for (int y = 0; y < target.height; y++) {
            Pair pair = pair_at(y, source.height, target.height, 0);
            int needed[2] = {pair.first, pair.second};
            __m256i *sums[2];
            prefetch_rows(source, pair_at(y + ROWS_AHEAD, source.height, target.height, 0));
            for (int i = 0; i < 2; i++) {
                sums[i] = scratch + needed[i] % 2 * (size_t)count;
                if (kept[needed[i] % 2] != needed[i])
                    resize_row(source.pixels + needed[i] * source.stride, groups, count, sums[i]);
                kept[needed[i] % 2] = needed[i];
            }
            blend_rows(sums, pair, count, row);
            memcpy(target.pixels + y * target.stride, row, 3 * (size_t)target.width);
        }
    }
    int status = groups && scratch ? 0 : -1;
    free(groups);
    free(scratch);
    return status;
}

int resize_bilinear(Image source, int mirrored, Image target) {
    return source.width >= 3 && __builtin_cpu_supports("avx2") ? resize(source, mirrored, target) : -1;
}

#else

int resize_bilinear(Image source, int mirrored, Image target) { return -1; }

#endif

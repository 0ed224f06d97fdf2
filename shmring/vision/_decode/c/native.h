/* The functions of shmring.vision._decode._native. None of these touches Python. */

#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define ALWAYS_INLINE static inline __attribute__((always_inline))

/* Such a function is compiled twice, and the CPU picks one when the module is loaded. */
#if defined(__x86_64__) && defined(__GLIBC__)
#define WITH_AVX2 __attribute__((target_clones("avx2", "default")))
#define WITH_BMI2 __attribute__((target_clones("bmi2", "default")))
#else
#define WITH_AVX2
#define WITH_BMI2
#endif

typedef struct {
    const uint8_t *data;
    size_t size;
} Bytes;

/* Pixels of one byte a channel. Each row starts `stride` bytes after the one before. */
typedef struct {
    uint8_t *pixels;
    int width, height, channels;
    ptrdiff_t stride;
} Image;

/* What libjpeg said of a file. Each text is empty if it said nothing of that kind. */
typedef struct {
    char damage[200];  /* Pixels are wrong or missing. */
    char warning[200]; /* The file breaks a rule, but its pixels are there. */
    bool by_libjpeg;   /* libjpeg read the Huffman codes, and not scan.c. */
} Report;

/* The start of the memory that holds checkpoints. checkpoints.py writes the first two fields, and
 * all that follows starts as zeros. */
typedef struct {
    uint64_t secrets[2];
    uint64_t size; /* Of all that memory. It is under 4 GiB. */
    uint32_t used, root;
} Store;

/* Which part of a JPEG to decode. The picture is first made `shrink` times smaller: 1, 2, 4 or 8. */
typedef struct {
    Bytes file;
    int shrink, left, top;
    Image target;      /* It has the window's size. */
    Store *store;      /* NULL if no checkpoints are to be used or kept. */
    bool only_libjpeg; /* For the tests, which compare the two. */
} Window;

Report decode_window(Window window);

/* Resize `box` (left, top, right, bottom) of an RGB image to all of `target`. Returns -1 if memory
 * runs out. */
int resize_bicubic(Image source, const float box[4], Image target);

/* Resize all of an RGB image to all of `target`, which must not overlap it. Returns -1, with nothing
 * written, if this CPU or this image does not allow it. */
int resize_bilinear(Image source, int mirrored, Image target);

/* Compares the extension's Huffman decoder with libjpeg's, on any bytes, and aborts if they differ.
 *
 * With -DFUZZER this is a target for libFuzzer. Otherwise `compare ROUNDS FILE...` tries each file
 * whole and damaged. Of the whole files it prints how many windows our decoder read, with a digest of
 * their pixels and of their resizes. That is to be the same on every CPU.
 */

#undef NDEBUG
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <jpeglib.h>
#include <setjmp.h>

#include "native.h"

#define MOST_PIXELS (1 << 18)
#define STORE_BYTES (1 << 14)
#define WINDOWS 3

static uint64_t random_state, digest;
static long read_by_us;

static uint32_t below(uint32_t limit) {
    random_state = random_state * 6364136223846793005u + 1442695040888963407u;
    return (random_state >> 33) % limit;
}

static Image new_image(int width, int height, int channels) {
    return (Image){malloc(width * height * channels), width, height, channels, width * channels};
}

static void add_to_digest(Image image) {
    for (ptrdiff_t at = 0; at < image.stride * image.height; at++)
        digest = digest * 1000003 + image.pixels[at];
}

static void leave(j_common_ptr decoder) { longjmp(decoder->client_data, 1); }
static void ignore(j_common_ptr decoder, int level) {}

/* The picture's size, with no pixels. The width is 0 if it cannot be read, or is too large. */
static Image measure(Bytes file, int shrink) {
    struct jpeg_decompress_struct decoder = {0};
    struct jpeg_error_mgr errors;
    static Image size;
    jmp_buf give_up;
    size = (Image){0};
    decoder.err = jpeg_std_error(&errors);
    errors.error_exit = leave;
    errors.emit_message = ignore;
    decoder.client_data = give_up;
    if (setjmp(give_up) == 0) {
        jpeg_create_decompress(&decoder);
        jpeg_mem_src(&decoder, file.data, file.size);
        jpeg_read_header(&decoder, TRUE);
        if ((uint64_t)decoder.image_width * decoder.image_height <= MOST_PIXELS)
            size = (Image){NULL, (decoder.image_width - 1) / shrink + 1,
                           (decoder.image_height - 1) / shrink + 1,
                           decoder.num_components == 4 ? 4 : 3};
    }
    jpeg_destroy_decompress(&decoder);
    return size;
}

static void resize(Image source, bool digests) {
    int width = 1 + below(70), height = 1 + below(70);
    Image target = new_image(width, height, 3);
    float box[4] = {0, 0, source.width, source.height};
    for (int side = 0; side < 4; side++)
        box[side] += (side < 2 ? 1 : -1) * (float)below(40) / 100;
    assert(resize_bicubic(source, box, target) == 0);
    if (digests)
        add_to_digest(target);
    resize_bilinear(source, below(2), target); /* Only some CPUs have it. */
    free(target.pixels);
}

static void compare_window(Window window, Store *store, const Image *whole, bool digests) {
    Image wanted = window.target;
    size_t size = wanted.stride * wanted.height;
    window.only_libjpeg = true;
    Report said = decode_window(window);
    for (int y = 0; whole && y < wanted.height; y++) {
        uint8_t *row = whole->pixels + (window.top + y) * whole->stride;
        assert(!memcmp(wanted.pixels + y * wanted.stride, row + window.left * whole->channels,
                       wanted.stride));
    }
    window.only_libjpeg = false;
    window.target.pixels = malloc(size);
    for (int with_store = 0; with_store < 2; with_store++) {
        window.store = with_store ? store : NULL;
        memset(window.target.pixels, with_store, size);
        Report report = decode_window(window);
        assert(!strcmp(report.damage, said.damage) && !strcmp(report.warning, said.warning));
        assert(said.damage[0] || !memcmp(window.target.pixels, wanted.pixels, size));
        read_by_us += digests && !report.by_libjpeg;
    }
    free(window.target.pixels);
    if (digests && !said.damage[0])
        add_to_digest(wanted);
    if (!said.damage[0] && wanted.channels == 3 && below(4) == 0)
        resize(wanted, digests);
}

/* A comment after the start marker makes a small file large enough for our decoder, and for
 * checkpoints. The copy has its exact size, so that a read beyond it is noticed. */
static Bytes with_comment(const uint8_t *data, size_t size, size_t length) {
    uint8_t *copy = calloc(size + 2 + length, 1);
    memcpy(copy, data, 2);
    memcpy(copy + 2, (uint8_t[]){0xFF, JPEG_COM, length >> 8, length & 255}, 4);
    memcpy(copy + 4 + length, data + 2, size - 2);
    return (Bytes){copy, size + 2 + length};
}

static void compare_file(const uint8_t *data, size_t size, Store *store, bool digests) {
    Bytes file = with_comment(data, size, 4096 + below(20000));
    int shrink = below(2) ? 1 : 1 << below(4);
    Image full = measure(file, shrink);
    if (full.width > 0) {
        Image whole = new_image(full.width, full.height, full.channels);
        Report report = decode_window((Window){file, shrink, 0, 0, whole, .only_libjpeg = true});
        for (int number = 0; number < WINDOWS; number++) {
            int left = below(full.width), top = below(full.height);
            int width = 1 + below(full.width - left), height = 1 + below(full.height - top);
            if (below(4) == 0)
                height = full.height - top; /* What follows the last row is then checked, too. */
            Window window = {file, shrink, left, top, new_image(width, height, full.channels)};
            compare_window(window, store, report.damage[0] ? NULL : &whole, digests);
            free(window.target.pixels);
        }
        free(whole.pixels);
    }
    free((void *)file.data);
}

static Store *new_store(size_t size) {
    Store *store = calloc(size, 1);
    *store = (Store){.secrets = {0x9E3779B97F4A7C15, 0xD1B54A32D192ED03}, .size = size};
    return store;
}

#ifdef FUZZER

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (size < 2)
        return 0;
    random_state = size; /* The input decides every draw, so a failure can be repeated. */
    for (size_t at = 0; at < size; at += 7)
        random_state = random_state * 31 + data[at];
    Store *store = new_store(STORE_BYTES);
    compare_file(data, size, store, false);
    free(store);
    return 0;
}

#else

int main(int count, char **arguments) {
    static uint8_t data[1 << 20], damaged[sizeof data];
    Store *store = new_store(4 * STORE_BYTES); /* It fills up on the way. */
    for (int number = 2; number < count; number++) {
        FILE *file = fopen(arguments[number], "rb");
        size_t size = fread(data, 1, sizeof data, file);
        fclose(file);
        for (int round = 0; round < atoi(arguments[1]); round++) {
            /* Releases of libjpeg differ on damaged files, which must not shift later draws. */
            random_state = number * 1000003 + round;
            compare_file(data, size, store, true);
            memcpy(damaged, data, size);
            size_t at = below(size);
            damaged[at] ^= 1 << below(8);
            compare_file(damaged, size, store, false);
        }
    }
    printf("%ld %016llx\n", read_by_us, (unsigned long long)digest);
    free(store);
    return 0;
}

#endif

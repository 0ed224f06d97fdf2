/* Decodes only a window of a JPEG, bit for bit as a whole decode would give it. */

#include <setjmp.h>
#include <stdio.h>
#include <string.h>

#include <jpeglib.h>
#include <jerror.h>

#include "takeover.h"

#if !defined(LIBJPEG_TURBO_VERSION_NUMBER) || LIBJPEG_TURBO_VERSION_NUMBER < 2000006
#error "This needs libjpeg-turbo 2.0.6 or later, whose partial decoding is exact."
#endif

/* Where colour has fewer columns than brightness, libjpeg interpolates it, and takes a cropped row's
 * ends for the picture's. So this many more columns are then decoded on either side. */
#define MARGIN 8
/* libjpeg writes a row that starts at a multiple of 16 or 32 straight to main memory, with
 * non-temporal stores. Reading it back from there is slow, so ours starts this much later. */
#define MISALIGNMENT 8

typedef struct {
    struct jpeg_error_mgr manager; /* First, so that libjpeg's pointer to it points to this too. */
    jmp_buf give_up;
    Report *report;
} Errors;

static void fail(j_common_ptr decoder) {
    Errors *errors = (Errors *)decoder->err;
    decoder->err->format_message(decoder, errors->report->damage);
    longjmp(errors->give_up, 1);
}

static void fail_with(j_decompress_ptr decoder, const char *reason) {
    Errors *errors = (Errors *)decoder->err;
    snprintf(errors->report->damage, sizeof errors->report->damage, "%s", reason);
    longjmp(errors->give_up, 1);
}

static void on_message(j_common_ptr decoder, int level) {
    if (level >= 0)
        return; /* A trace, not a warning. */
    switch (decoder->err->msg_code) {
    case JWRN_JPEG_EOF: /* If more than the end marker is missing, another warning follows. */
        break;
    case JWRN_HIT_MARKER:
    case JWRN_HUFF_BAD_CODE:
    case JWRN_MUST_RESYNC:
    case JWRN_BOGUS_PROGRESSION:
        fail(decoder);
        break;
    default:
        decoder->err->format_message(decoder, ((Errors *)decoder->err)->report->warning);
    }
}

/* A file that ends between two scans gets no warning from libjpeg. */
static int has_every_scan(j_decompress_ptr decoder) {
    for (int component = 0; component < decoder->num_components; component++) {
        if (decoder->comp_info[component].quant_table == NULL)
            return 0;
        for (int k = 0; decoder->progressive_mode && k < DCTSIZE2; k++)
            if (decoder->coef_bits[component][k] != 0)
                return 0;
    }
    return 1;
}

/* In libjpeg-turbo 2.1, a cropped row gets the wrong width of colour if that is both scaled and
 * interpolated. It takes a sampling factor of 4, as in 4:1:0, so such rows are decoded whole. */
static int can_crop(j_decompress_ptr decoder, int shrink) {
    return shrink == 1 || (decoder->max_h_samp_factor < 4 && decoder->max_v_samp_factor < 4);
}

/* Make libjpeg give only the window's columns and a few more. Returns the first that it gives. */
static JDIMENSION crop_columns(j_decompress_ptr decoder, Window window) {
    if (!can_crop(decoder, window.shrink))
        return 0;
    JDIMENSION left = window.left, right = left + window.target.width;
    JDIMENSION margin = decoder->max_h_samp_factor > 1 ? MARGIN : 0;
    JDIMENSION first = left > margin ? left - margin : 0;
    JDIMENSION end = right + margin < decoder->output_width ? right + margin : decoder->output_width;
    JDIMENSION columns = end - first;
    jpeg_crop_scanline(decoder, &first, &columns); /* It moves `first` back to an MCU's start. */
    return first;
}

static void start(j_decompress_ptr decoder, Window window) {
    Image target = window.target;
    jpeg_mem_src(decoder, window.file.data, window.file.size);
    jpeg_read_header(decoder, TRUE);
    decoder->out_color_space = target.channels == 4 ? JCS_CMYK : JCS_RGB;
    decoder->scale_denom = window.shrink;
    jpeg_start_decompress(decoder);
    if (!has_every_scan(decoder))
        fail_with(decoder, "Some of its scans are missing");
    if ((JDIMENSION)window.left + target.width > decoder->output_width ||
        (JDIMENSION)window.top + target.height > decoder->output_height ||
        decoder->output_components != target.channels)
        fail_with(decoder, "Its headers disagree");
}

static void read_rows(j_decompress_ptr decoder, Window window, JDIMENSION first_column) {
    Image target = window.target;
    size_t unwanted = (size_t)(window.left - first_column) * target.channels;
    jpeg_skip_scanlines(decoder, window.top);
    /* libjpeg frees this with the decoder, so an error leaks nothing. */
    JDIMENSION length = MISALIGNMENT + decoder->output_width * target.channels;
    JSAMPARRAY row = decoder->mem->alloc_sarray((j_common_ptr)decoder, JPOOL_IMAGE, length, 1);
    row[0] += MISALIGNMENT;
    for (int y = 0; y < target.height; y++) {
        if (jpeg_read_scanlines(decoder, row, 1) != 1)
            fail_with(decoder, "It has too few rows");
        memcpy(target.pixels + y * target.stride, row[0] + unwanted,
               (size_t)target.width * target.channels);
    }
}

static void decode(Window window, Report *report) {
    struct jpeg_decompress_struct decoder = {0};
    Errors errors = {.report = report};
    Takeover takeover = {0};
    volatile bool has_pixels = false;
    *report = (Report){.by_libjpeg = true};
    decoder.err = jpeg_std_error(&errors.manager);
    errors.manager.error_exit = fail;
    errors.manager.emit_message = on_message;
    if (setjmp(errors.give_up) == 0) {
        jpeg_create_decompress(&decoder);
        start(&decoder, window);
        JDIMENSION first = crop_columns(&decoder, window);
        report->by_libjpeg = window.only_libjpeg || !take_over(&takeover, &decoder, window, first);
        read_rows(&decoder, window, first);
        if (!report->by_libjpeg) {
            finish_takeover(&decoder);
        } else if (decoder.output_scanline == decoder.output_height) {
            has_pixels = true;
            jpeg_finish_decompress(&decoder); /* It warns of bytes that were left over. */
        }
    } else if (has_pixels) {
        report->damage[0] = '\0'; /* What follows the last pixel cannot harm the picture. */
    }
    jpeg_destroy_decompress(&decoder);
    if (takeover.scan)
        close_scan(takeover.scan);
}

Report decode_window(Window window) {
    Report report;
    decode(window, &report);
    if (report.damage[0] && !report.by_libjpeg) {
        window.only_libjpeg = true; /* It decides what is damage, and how to say so. */
        decode(window, &report);
    }
    return report;
}

/* See takeover.h. */

#include "takeover.h"

#include <jerror.h>

/* The releases whose `decode_mcu` is as declared below. With any other, libjpeg does all the work. */
#define KNOWN_RELEASE                                                                              \
    (LIBJPEG_TURBO_VERSION_NUMBER >= 2001000 && LIBJPEG_TURBO_VERSION_NUMBER < 3003000)

/* The first members of the struct that libjpeg declares in jpegint.h, which it does not install. */
struct jpeg_entropy_decoder_start {
    void (*start_pass)(j_decompress_ptr decoder);
    boolean (*decode_mcu)(j_decompress_ptr decoder, JBLOCKROW *blocks);
};

/* `blocks` is NULL in the rows that libjpeg skips. */
static boolean decode_mcu(j_decompress_ptr decoder, JBLOCKROW *blocks) {
    Takeover *takeover = decoder->client_data;
    uint32_t mcu = takeover->mcu++, column = takeover->column++;
    if (takeover->column == decoder->MCUs_per_row)
        takeover->column = 0;
    bool is_wanted = blocks && takeover->first_column <= column && column < takeover->end_column;
    if (is_wanted && !read_mcu(takeover->scan, mcu, blocks))
        ERREXIT(decoder, JERR_BAD_DCT_COEF);
    return TRUE;
}

bool take_over(Takeover *takeover, j_decompress_ptr decoder, Window window, JDIMENSION left) {
    Scan *scan = KNOWN_RELEASE ? open_scan(decoder, window.file, window.store) : NULL;
    if (!scan)
        return false;
    /* A lone component's MCU is one block, whatever sampling its header states. */
    int blocks_across = decoder->num_components == 1 ? 1 : decoder->max_h_samp_factor;
    uint32_t mcu_width = blocks_across * DCTSIZE / window.shrink;
    *takeover = (Takeover){
        .scan = scan,
        .first_column = left / mcu_width,
        .end_column = (left + decoder->output_width - 1) / mcu_width + 1,
    };
    decoder->client_data = takeover;
    ((struct jpeg_entropy_decoder_start *)decoder->entropy)->decode_mcu = decode_mcu;
    return true;
}

void finish_takeover(j_decompress_ptr decoder) {
    Takeover *takeover = decoder->client_data;
    if (!seek_mcu(takeover->scan, takeover->mcu))
        ERREXIT(decoder, JERR_BAD_DCT_COEF);
}

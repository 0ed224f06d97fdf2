/* Puts scan.c in the place of libjpeg's Huffman decoder. libjpeg still makes the pixels.
 *
 * This is the only use of libjpeg's insides. It calls `entropy->decode_mcu` once for each MCU, in
 * order, whether it wants the coefficients or not. Here only the wanted ones are read.
 */

#pragma once

#include "scan.h"

typedef struct {
    Scan *scan;                        /* The caller closes it, even after an error. */
    uint32_t mcu, column;              /* What libjpeg asks for next. */
    uint32_t first_column, end_column; /* The MCUs of a row that it makes pixels from. */
} Takeover;

/* `decoder` has been started, and makes the columns of pixels from `left` on. Returns false, with
 * nothing changed, if this file or this release of libjpeg does not allow it. If the scan turns out
 * to have a flaw, libjpeg's error handler is called. */
bool take_over(Takeover *takeover, j_decompress_ptr decoder, Window window, JDIMENSION left);

/* Check the MCUs that libjpeg has asked for since the last wanted one, as it would have. */
void finish_takeover(j_decompress_ptr decoder);

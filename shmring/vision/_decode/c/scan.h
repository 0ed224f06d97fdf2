/* Reads the coefficients of a baseline JPEG's only scan, and passes over those that nobody wants.
 *
 * A scan is a row-by-row sequence of MCUs. An MCU has the blocks of every component for one tile of
 * the picture, usually 8 or 16 pixels wide. Nothing says where an MCU starts but the end of the one
 * before it, unless a checkpoint remembers it.
 *
 * Whatever a flawless file would not hold makes a function fail. The caller then leaves the whole
 * file to libjpeg, so nothing here needs to know what libjpeg makes of damage.
 */

#pragma once

#include <stdio.h>

#include <jpeglib.h>

#include "checkpoints.h"

typedef struct Scan Scan;

/* `decoder` has just been started on `file`. Returns NULL if the file is not of this kind, or if
 * memory runs out. `store` may be NULL. */
Scan *open_scan(j_decompress_ptr decoder, Bytes file, Store *store);

void close_scan(Scan *scan);

/* Go forward to the start of this MCU. Everything before it has then been found flawless. */
bool seek_mcu(Scan *scan, uint32_t mcu);

/* Go forward to this MCU, and read it into blocks that hold zeros. */
bool read_mcu(Scan *scan, uint32_t mcu, JBLOCKROW *blocks);

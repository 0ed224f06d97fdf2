/* Turns the rows of a matrix of bytes into columns. */

#pragma once

#include <string.h>

#include "native.h"

#define TILE 16

typedef uint8_t TileRow __attribute__((vector_size(TILE)));

/* Interleaving a tile's upper half with its lower half moves each byte to the place whose 8-bit
 * number is its own, rotated by one bit. Four times over, that swaps its row and its column. */
ALWAYS_INLINE void transpose_tile(const uint8_t *from, ptrdiff_t from_stride, uint8_t *to,
                                  ptrdiff_t to_stride) {
    TileRow rows[TILE], interleaved[TILE];
    for (int row = 0; row < TILE; row++)
        memcpy(&rows[row], from + row * from_stride, TILE);
    for (int round = 0; round < 4; round++) {
        for (int row = 0; row < TILE / 2; row++) {
            TileRow a = rows[row], b = rows[row + TILE / 2];
            interleaved[2 * row] = (TileRow){a[0], b[0], a[1], b[1], a[2], b[2], a[3], b[3],
                                             a[4], b[4], a[5], b[5], a[6], b[6], a[7], b[7]};
            interleaved[2 * row + 1] =
                (TileRow){a[8],  b[8],  a[9],  b[9],  a[10], b[10], a[11], b[11],
                          a[12], b[12], a[13], b[13], a[14], b[14], a[15], b[15]};
        }
        for (int row = 0; row < TILE; row++)
            rows[row] = interleaved[row];
    }
    for (int row = 0; row < TILE; row++)
        memcpy(to + row * to_stride, &rows[row], TILE);
}

ALWAYS_INLINE void transpose(const uint8_t *from, ptrdiff_t from_stride, int rows, int columns,
                             uint8_t *to, ptrdiff_t to_stride) {
    if (rows < TILE || columns < TILE) {
        for (int row = 0; row < rows; row++)
            for (int column = 0; column < columns; column++)
                to[column * to_stride + row] = from[row * from_stride + column];
        return;
    }
    /* The last tile in each direction overlaps the one before it. */
    for (int next_column = 0; next_column < columns; next_column += TILE) {
        int column = next_column < columns - TILE ? next_column : columns - TILE;
        for (int next_row = 0; next_row < rows; next_row += TILE) {
            int row = next_row < rows - TILE ? next_row : rows - TILE;
            transpose_tile(from + row * from_stride + column, from_stride,
                           to + column * to_stride + row, to_stride);
        }
    }
}

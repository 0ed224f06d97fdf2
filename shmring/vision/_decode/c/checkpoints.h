/* Remembers places in JPEGs at which decoding can start, in memory that workers share.
 *
 * A file is known by a hash of all its content, so a changed file is another file. Nothing is ever
 * removed and nothing is locked: each addition becomes visible through one atomic write, so a worker
 * may be killed anywhere.
 */

#pragma once

#include "native.h"

#define POSITION_BITS 28
#define DC_BITS 12 /* A flawless file's DC values fit. */
#define CHECKPOINT_COMPONENTS 3

/* All that the decoder knows at the start of an MCU. The smaller it is, the more a file may have. */
typedef struct {
    uint64_t position : POSITION_BITS; /* In bits, from the start of the scan's data. */
    int64_t dc0 : DC_BITS, dc1 : DC_BITS, dc2 : DC_BITS; /* Each component's last DC value. */
} Checkpoint;

/* One file's. The first `known` have been found. */
typedef struct {
    uint64_t hash;
    uint32_t children[4]; /* Files form a tree, in which two more bits of the hash choose a child. */
    uint32_t room, known;
    Checkpoint list[];
} Checkpoints;

/* The file's checkpoints, which are added if it is new. They take at most 1% of its size, and have
 * room for no more than `most`. Returns NULL if the store is full or the file is too small. */
Checkpoints *find_checkpoints(Store *store, Bytes file, uint32_t most);

uint32_t known_checkpoints(const Checkpoints *checkpoints);

/* It does nothing unless this is the first one that is not known. */
void add_checkpoint(Checkpoints *checkpoints, uint32_t number, Checkpoint checkpoint);

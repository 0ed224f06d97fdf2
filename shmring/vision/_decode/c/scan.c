/* See scan.h. */

#include "scan.h"

#include <stdlib.h>

#include "huffman.h"

#define MARKER 0xFF
/* For a smaller file, building the tables costs more than they save. */
#define FEWEST_BYTES 4096
/* Up to this, a bit's position fits in 32 bits. */
#define MOST_BYTES (1 << 28)
#define DC_LIMIT (1 << (DC_BITS - 1))
/* The position is checked after each MCU, so this many zeros follow the data. */
#define PADDING (D_MAX_BLOCKS_IN_MCU * MOST_BLOCK_BYTES)

typedef struct {
    const Codes *dc_codes;
    const AcCodes *ac_codes;
    int component;
} Block;

struct Scan {
    uint8_t *bytes; /* The scan's data, without stuffing or markers. */
    Codes *dc_tables[NUM_HUFF_TBLS];
    AcCodes *ac_tables[NUM_HUFF_TBLS];
    Block blocks[D_MAX_BLOCKS_IN_MCU];
    int block_count;
    uint32_t mcu_count;

    /* Where reading stands. */
    uint32_t mcu;
    uint64_t position; /* In bits. */
    int dc[MAX_COMPS_IN_SCAN];

    /* A restart marker follows every so many MCUs. The next then starts on a whole byte, with DC
     * values of 0. A file without such markers is one interval. */
    uint32_t interval_mcus;
    uint32_t *interval_ends; /* In bits. */
    uint32_t interval, interval_last_mcu;

    Checkpoints *checkpoints; /* NULL if none are kept. */
    uint32_t spacing;         /* Checkpoint n is the start of MCU n * spacing. */
    uint32_t next_checkpoint_mcu;
};

static bool is_one_baseline_scan(j_decompress_ptr decoder) {
    return !decoder->progressive_mode && !decoder->arith_code && decoder->data_precision == 8 &&
           !jpeg_has_multiple_scans(decoder) && decoder->Ss == 0 &&
           decoder->Se == LAST_COEFFICIENT && decoder->Ah == 0 && decoder->Al == 0;
}

/* libjpeg has checked that each table that the scan names is there. */
static bool make_tables(Scan *scan, j_decompress_ptr decoder) {
    scan->block_count = decoder->blocks_in_MCU;
    for (int block = 0; block < scan->block_count; block++) {
        int component = decoder->MCU_membership[block];
        int dc = decoder->cur_comp_info[component]->dc_tbl_no;
        int ac = decoder->cur_comp_info[component]->ac_tbl_no;
        if (!scan->dc_tables[dc]) {
            const JHUFF_TBL *stored = decoder->dc_huff_tbl_ptrs[dc];
            Codes *table = scan->dc_tables[dc] = malloc(sizeof(Codes));
            if (!table || !make_codes(table, stored->bits, stored->huffval))
                return false;
        }
        if (!scan->ac_tables[ac]) {
            const JHUFF_TBL *stored = decoder->ac_huff_tbl_ptrs[ac];
            AcCodes *table = scan->ac_tables[ac] = malloc(sizeof(AcCodes));
            if (!table || !make_codes(&table->codes, stored->bits, stored->huffval))
                return false;
            make_pairs(table);
        }
        scan->blocks[block] = (Block){scan->dc_tables[dc], scan->ac_tables[ac], component};
    }
    return true;
}

/* In a file, a data byte of 0xFF is followed by a 0, since otherwise it would begin a marker. The
 * eight restart markers take turns, and the last interval ends with the image's end marker. */
static bool copy_data(Scan *scan, Bytes data) {
    const uint8_t *from = data.data, *end = data.data + data.size;
    uint32_t intervals = (scan->mcu_count - 1) / scan->interval_mcus + 1;
    if (intervals > data.size)
        return false;
    scan->interval_ends = malloc(intervals * sizeof(uint32_t));
    scan->bytes = malloc(data.size + PADDING);
    if (!scan->interval_ends || !scan->bytes)
        return false;
    uint8_t *to = scan->bytes;
    for (uint32_t interval = 0; interval < intervals;) {
        const uint8_t *marker = memchr(from, MARKER, end - from);
        if (!marker || marker + 1 == end)
            return false;
        memcpy(to, from, marker - from);
        to += marker - from;
        from = marker + 2;
        if (marker[1] == 0)
            *to++ = MARKER;
        else if (marker[1] == (interval + 1 < intervals ? JPEG_RST0 + interval % 8 : JPEG_EOI))
            scan->interval_ends[interval++] = 8 * (to - scan->bytes);
        else
            return false;
    }
    memset(to, 0, PADDING);
    return true;
}

static void enter_interval(Scan *scan, uint32_t interval) {
    uint32_t end = (interval + 1) * scan->interval_mcus;
    scan->interval = interval;
    scan->interval_last_mcu = (end < scan->mcu_count ? end : scan->mcu_count) - 1;
}

Scan *open_scan(j_decompress_ptr decoder, Bytes file, Store *store) {
    if (file.size < FEWEST_BYTES || file.size > MOST_BYTES || !is_one_baseline_scan(decoder))
        return NULL;
    Scan *scan = calloc(1, sizeof(Scan));
    if (!scan)
        return NULL;
    scan->mcu_count = decoder->MCUs_per_row * decoder->MCU_rows_in_scan;
    scan->interval_mcus = decoder->restart_interval ? decoder->restart_interval : scan->mcu_count;
    Bytes data = {decoder->src->next_input_byte, decoder->src->bytes_in_buffer};
    if (!copy_data(scan, data) || !make_tables(scan, decoder)) {
        close_scan(scan);
        return NULL;
    }
    enter_interval(scan, 0);
    bool fits_checkpoints =
        decoder->num_components <= CHECKPOINT_COMPONENTS && 8 * data.size < 1 << POSITION_BITS;
    if (store && fits_checkpoints)
        scan->checkpoints = find_checkpoints(store, file, scan->mcu_count);
    if (scan->checkpoints)
        scan->spacing = (scan->mcu_count - 1) / scan->checkpoints->room + 1;
    else
        scan->next_checkpoint_mcu = UINT32_MAX;
    return scan;
}

void close_scan(Scan *scan) {
    for (int table = 0; table < NUM_HUFF_TBLS; table++) {
        free(scan->dc_tables[table]);
        free(scan->ac_tables[table]);
    }
    free(scan->interval_ends);
    free(scan->bytes);
    free(scan);
}

static void save_checkpoint(Scan *scan) {
    Checkpoint checkpoint = {scan->position, scan->dc[0], scan->dc[1], scan->dc[2]};
    add_checkpoint(scan->checkpoints, scan->mcu / scan->spacing, checkpoint);
    scan->next_checkpoint_mcu += scan->spacing;
}

/* Go to the last checkpoint at or before this MCU, if that is further on. */
static void jump_towards(Scan *scan, uint32_t mcu) {
    uint32_t known = known_checkpoints(scan->checkpoints);
    if (known == 0)
        return;
    uint32_t number = mcu / scan->spacing < known ? mcu / scan->spacing : known - 1;
    if (number * scan->spacing <= scan->mcu)
        return;
    Checkpoint checkpoint = scan->checkpoints->list[number];
    uint32_t interval = number * scan->spacing / scan->interval_mcus;
    if (checkpoint.position > scan->interval_ends[interval])
        return; /* Reading stays in bounds even if the store is wrong. */
    scan->mcu = scan->next_checkpoint_mcu = number * scan->spacing;
    scan->position = checkpoint.position;
    scan->dc[0] = checkpoint.dc0;
    scan->dc[1] = checkpoint.dc1;
    scan->dc[2] = checkpoint.dc2;
    enter_interval(scan, interval);
}

/* Only the bits that fill an interval's last byte may be left over. */
static bool restart(Scan *scan) {
    uint32_t end = scan->interval_ends[scan->interval];
    if (end - scan->position >= 8)
        return false;
    scan->position = end;
    memset(scan->dc, 0, sizeof scan->dc);
    enter_interval(scan, scan->interval + 1);
    return true;
}

/* This is compiled once for reading and once for passing over, with `keep` as a constant. */
ALWAYS_INLINE bool next_mcu(Scan *scan, JBLOCKROW *blocks, bool keep) {
    if (scan->mcu >= scan->mcu_count)
        return false;
    if (scan->mcu == scan->next_checkpoint_mcu)
        save_checkpoint(scan);
    Bits bits = bits_at(scan->bytes, scan->position);
    for (int number = 0; number < scan->block_count; number++) {
        const Block *block = &scan->blocks[number];
        int16_t *coefficients = keep ? *blocks[number] : NULL;
        int difference;
        if (read_symbol(block->dc_codes, &bits, &difference) < 0)
            return false;
        int dc = scan->dc[block->component] += difference;
        if (dc < -DC_LIMIT || dc >= DC_LIMIT || !read_ac(block->ac_codes, &bits, keep, coefficients))
            return false;
        if (keep)
            coefficients[0] = dc;
    }
    scan->position = bits.position;
    if (scan->position > scan->interval_ends[scan->interval])
        return false;
    return scan->mcu++ < scan->interval_last_mcu || restart(scan);
}

WITH_BMI2 static bool pass_over(Scan *scan, uint32_t mcu) {
    while (scan->mcu < mcu)
        if (!next_mcu(scan, NULL, false))
            return false;
    return true;
}

bool seek_mcu(Scan *scan, uint32_t mcu) {
    if (mcu == scan->mcu)
        return true;
    if (scan->checkpoints)
        jump_towards(scan, mcu < scan->mcu_count ? mcu : scan->mcu_count - 1);
    return pass_over(scan, mcu);
}

WITH_BMI2 static bool read_next(Scan *scan, JBLOCKROW *blocks) {
    return next_mcu(scan, blocks, true);
}

bool read_mcu(Scan *scan, uint32_t mcu, JBLOCKROW *blocks) {
    return seek_mcu(scan, mcu) && read_next(scan, blocks);
}

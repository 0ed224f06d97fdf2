/* Reads the Huffman codes of one block of a baseline JPEG (ITU T.81, section F.2.2).
 *
 * A block is 8 x 8 coefficients, in zigzag order. Each symbol is a Huffman code for one byte, whose
 * low half is the number of bits that follow the code and hold a value. A value whose first bit is
 * 0 is negative, and stored as its ones' complement.
 *
 * The first symbol is the DC coefficient, as a difference from the component's previous block. The
 * others are AC coefficients, and their byte's high half is the number of zeros before them. An AC
 * symbol without a value is sixteen zeros if that half is 15, and otherwise ends the block. A block
 * that reaches its last coefficient has no such end.
 */

#pragma once

#include <string.h>

#include "native.h"

#define LAST_COEFFICIENT 63
#define LONGEST_CODE 16
#define SHORT_CODE 9
#define PAIR_BITS 10
/* The most that reading one block can move on, with what `load_window` reads beyond that. */
#define MOST_BLOCK_BYTES (64 * (LONGEST_CODE + 15) / 8 + 9)
/* An advance that leaves the block, and is larger than any run of zeros can be. It stands for
 * "there is no coefficient to write": at a block's end, and for a symbol that a pair lacks. */
#define END 128

/* A Huffman table, for one symbol at a time. */
typedef struct {
    struct {
        uint8_t length, symbol; /* The length is 0 if the code is longer, or unknown. */
    } short_codes[1 << SHORT_CODE];
    /* For each length: the first number past its codes, and what takes a code to its symbol. */
    int32_t limits[LONGEST_CODE + 1], to_index[LONGEST_CODE + 1];
    uint8_t symbols[256];
} Codes;

/* What the next PAIR_BITS bits mean: one AC symbol, after a leading one if there is room for it.
 *
 * All of the leading symbol lies within those bits, so its value is known. Of the other, only the
 * code and the sign need to. Its value is then all `bits` bits, as a number, plus `offset`, in 16
 * bits that wrap round. The offset takes away the codes, and the complement of a negative value.
 * For the code 101 with two value bits, 10101 is -2, so its offset is -(10100 in binary) - 3.
 */
typedef struct {
    uint8_t bits;    /* Of both symbols. If not even one fits it is 0, and `advance` is END. */
    uint8_t advance; /* How many coefficients both move on. END counts for the block's end. */
    uint8_t lead_bits, lead_advance; /* The advance is END if there is no leading symbol. */
    int16_t lead_value;
    uint16_t offset;
} Pair;

typedef struct {
    Codes codes;
    Pair pairs[1 << PAIR_BITS];
} AcCodes;

/* `counts[n]` codes have n bits. Returns false if they do not make a Huffman table. */
bool make_codes(Codes *codes, const uint8_t counts[LONGEST_CODE + 1], const uint8_t symbols[256]);

void make_pairs(AcCodes *table);

/* Where the nth coefficient lies in a block. From END on it gives 0, so a write that is not wanted
 * needs no branch: it goes to the DC coefficient's place, which is filled in afterwards. */
extern const uint8_t ZIGZAG[256] __attribute__((visibility("hidden")));

/* A place in the data. In `window` and `ahead`, the next bit is the highest. */
typedef struct {
    const uint8_t *bytes;
    uint64_t position; /* In bits. */
    uint64_t window;   /* At least 57 bits, just loaded. */
    uint64_t ahead;    /* At least 26, left from the last window, so a look-up waits for no load. */
} Bits;

ALWAYS_INLINE uint64_t load_window(const uint8_t *bytes, uint64_t position) {
    uint64_t word;
    memcpy(&word, bytes + position / 8, sizeof word);
#if __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
    word = __builtin_bswap64(word);
#endif
    return word << position % 8;
}

ALWAYS_INLINE Bits bits_at(const uint8_t *bytes, uint64_t position) {
    uint64_t window = load_window(bytes, position);
    return (Bits){bytes, position, window, window};
}

/* Move on by at most 31 bits. */
ALWAYS_INLINE void consume(Bits *bits, size_t count) {
    bits->ahead = bits->window << count;
    bits->position += count;
    bits->window = load_window(bits->bytes, bits->position);
}

/* How many coefficients an AC symbol moves on. */
ALWAYS_INLINE unsigned advance_of(unsigned symbol) {
    unsigned zeros = symbol >> 4, value_bits = symbol & 15;
    return value_bits > 0 || zeros == 15 ? zeros + 1 : END;
}

/* Returns the symbol, or -1 if the table has no such code. */
ALWAYS_INLINE int read_symbol(const Codes *codes, Bits *bits, int *value) {
    unsigned length = codes->short_codes[bits->ahead >> (64 - SHORT_CODE)].length;
    unsigned symbol = codes->short_codes[bits->ahead >> (64 - SHORT_CODE)].symbol;
    if (__builtin_expect(length == 0, 0)) {
        int32_t longest = bits->ahead >> (64 - LONGEST_CODE);
        length = SHORT_CODE + 1;
        for (int shorter = SHORT_CODE + 1; shorter <= LONGEST_CODE; shorter++)
            length += longest >> (LONGEST_CODE - shorter) >= codes->limits[shorter];
        if (length > LONGEST_CODE)
            return -1;
        int32_t code = longest >> (LONGEST_CODE - length);
        symbol = codes->symbols[(uint8_t)(code + codes->to_index[length])];
    }
    unsigned value_bits = symbol & 15;
    uint64_t after_code = bits->window << length;
    int stored = after_code >> 1 >> (63 - value_bits); /* One shift by 64 would be undefined. */
    int is_negative = !(after_code >> 63);
    /* Signs are random, so a branch here would be mispredicted half the time. */
    *value = stored - is_negative * ((1 << value_bits) - 1);
    consume(bits, length + value_bits);
    return symbol;
}

ALWAYS_INLINE int16_t second_value(const Pair *pair, const Bits *bits) {
    return (bits->window >> (64 - pair->bits)) + pair->offset;
}

/* Read the AC symbols, and with `keep` write them into `block`. That holds zeros, and may get any
 * value at index 0. Returns false if a code is unknown. */
ALWAYS_INLINE bool read_ac(const AcCodes *table, Bits *bits, bool keep, int16_t *block) {
    size_t last = 0; /* The last coefficient that was read. */
    do {
        const Pair *pair = &table->pairs[bits->ahead >> (64 - PAIR_BITS)];
        while (last + pair->advance < LAST_COEFFICIENT) {
            size_t count = pair->bits, next = last + pair->advance;
            if (keep) {
                int16_t value = second_value(pair, bits);
                block[ZIGZAG[last + pair->lead_advance]] = pair->lead_value;
                block[ZIGZAG[next]] = value;
            }
            last = next;
            consume(bits, count);
            pair = &table->pairs[bits->ahead >> (64 - PAIR_BITS)];
        }
        if (__builtin_expect(pair->bits > 0, 1)) {
            /* The block ends in this pair. If it ends at the lead, the second symbol is the next
             * block's: `count` is then `lead_bits`, and the second value is written from END on.
             * A mask makes both choices, since a branch would often be mispredicted. */
            size_t lead = last + pair->lead_advance, next = last + pair->advance;
            size_t ends_at_lead = lead >= LAST_COEFFICIENT && lead < END;
            size_t count = pair->bits - (-ends_at_lead & (pair->bits - pair->lead_bits));
            if (keep) {
                int16_t value = second_value(pair, bits);
                block[ZIGZAG[lead]] = pair->lead_value;
                block[ZIGZAG[next | ends_at_lead * END]] = value;
            }
            consume(bits, count);
            return true;
        }
        int value, symbol = read_symbol(&table->codes, bits, &value);
        if (symbol < 0)
            return false;
        last += advance_of(symbol);
        if (keep)
            block[ZIGZAG[last]] = value;
    } while (last < LAST_COEFFICIENT);
    return true;
}

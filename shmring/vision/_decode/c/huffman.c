/* Builds the look-up tables that huffman.h reads with. */

#include "huffman.h"

/* A damaged block can run up to 15 places past its end. libjpeg puts that value last, too. */
const uint8_t ZIGZAG[256] = {
    0,  1,  8,  16, 9,  2,  3,  10, 17, 24, 32, 25, 18, 11, 4,  5,  12, 19, 26, 33,
    40, 48, 41, 34, 27, 20, 13, 6,  7,  14, 21, 28, 35, 42, 49, 56, 57, 50, 43, 36,
    29, 22, 15, 23, 30, 37, 44, 51, 58, 59, 52, 45, 38, 31, 39, 46, 53, 60, 61, 54,
    47, 55, 62, 63, 63, 63, 63, 63, 63, 63, 63, 63, 63, 63, 63, 63, 63, 63, 63, 63,
};

/* Codes count up in the order of their symbols, and double when they grow by a bit. */
bool make_codes(Codes *codes, const uint8_t counts[LONGEST_CODE + 1], const uint8_t symbols[256]) {
    memset(codes, 0, sizeof *codes);
    memcpy(codes->symbols, symbols, sizeof codes->symbols);
    int code = 0, index = 0;
    for (int length = 1; length <= LONGEST_CODE; length++, code *= 2) {
        codes->limits[length] = code + counts[length];
        codes->to_index[length] = index - code;
        if (codes->limits[length] > 1 << length || index + counts[length] > 256)
            return false;
        for (; code < codes->limits[length]; code++, index++) {
            int spare = SHORT_CODE - length;
            for (int rest = 0; spare >= 0 && rest < 1 << spare; rest++) {
                codes->short_codes[code << spare | rest].length = length;
                codes->short_codes[code << spare | rest].symbol = symbols[index];
            }
        }
    }
    return true;
}

/* An AC symbol alone. It is told by its first `known_by` bits: its code, and its sign if any. */
typedef struct {
    uint8_t known_by, bits, advance;
    uint16_t offset;
} Single;

static void add_single(Single *singles, unsigned code, int length, unsigned symbol) {
    int value_bits = symbol & 15, has_sign = value_bits > 0, known_by = length + has_sign;
    if (known_by > PAIR_BITS)
        return;
    int spare = PAIR_BITS - known_by;
    for (int sign = 0; sign <= has_sign; sign++) {
        unsigned complement = sign == 0 ? (1u << value_bits) - 1 : 0;
        Single single = {known_by, length + value_bits, advance_of(symbol),
                         -(code << value_bits) - complement};
        Single *first = singles + ((code << has_sign | sign) << spare);
        for (int rest = 0; rest < 1 << spare; rest++)
            first[rest] = single;
    }
}

void make_pairs(AcCodes *table) {
    const Codes *codes = &table->codes;
    Single singles[1 << PAIR_BITS];
    for (unsigned start = 0; start < 1 << PAIR_BITS; start++)
        singles[start] = (Single){.known_by = PAIR_BITS + 1, .advance = END};
    for (int length = 1; length <= PAIR_BITS; length++)
        for (int code = 2 * codes->limits[length - 1]; code < codes->limits[length]; code++)
            add_single(singles, code, length, codes->symbols[code + codes->to_index[length]]);

    for (unsigned start = 0; start < 1 << PAIR_BITS; start++) {
        Single lead = singles[start], next = singles[(start << lead.bits) % (1 << PAIR_BITS)];
        if (lead.advance == END || lead.bits + next.known_by > PAIR_BITS) {
            table->pairs[start] = (Pair){lead.bits, lead.advance, 0, END, 0, lead.offset};
            continue;
        }
        unsigned lead_as_number = start >> (PAIR_BITS - lead.bits);
        table->pairs[start] = (Pair){
            .bits = lead.bits + next.bits,
            .advance = lead.advance + next.advance,
            .lead_bits = lead.bits,
            .lead_advance = lead.advance,
            .lead_value = lead_as_number + lead.offset,
            .offset = next.offset - (lead_as_number << next.bits),
        };
    }
}

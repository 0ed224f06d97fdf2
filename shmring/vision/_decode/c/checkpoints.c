/* See checkpoints.h. */

#include "checkpoints.h"

#include <string.h>

#define FEWEST_CHECKPOINTS 4
#define LANES 4

/* Both halves of the product, so that every bit of either factor reaches every bit of the result. */
static inline uint64_t mix(uint64_t a, uint64_t b) {
    unsigned __int128 product = (unsigned __int128)a * b;
    return (uint64_t)product ^ (uint64_t)(product >> 64);
}

static inline void hash_chunk(uint64_t lanes[LANES], const uint8_t *chunk, uint64_t secret) {
    for (int lane = 0; lane < LANES; lane++) {
        uint64_t words[2];
        memcpy(words, chunk + lane * sizeof words, sizeof words);
        lanes[lane] = mix(words[0] ^ secret, words[1] ^ lanes[lane]);
    }
}

/* The secrets are random, so no file can be made to have another's hash. */
static uint64_t hash_of(Bytes file, const uint64_t secrets[2]) {
    uint64_t lanes[LANES] = {secrets[1], secrets[1], secrets[1], secrets[1]};
    uint8_t last_chunk[16 * LANES] = {0};
    size_t at = 0;
    for (; at + sizeof last_chunk <= file.size; at += sizeof last_chunk)
        hash_chunk(lanes, file.data + at, secrets[0]);
    memcpy(last_chunk, file.data + at, file.size - at);
    hash_chunk(lanes, last_chunk, secrets[0]);
    uint64_t hash = file.size;
    for (int lane = 0; lane < LANES; lane++)
        hash = mix(hash ^ secrets[0], lanes[lane] ^ secrets[1]);
    return hash;
}

static Checkpoints *at_offset(Store *store, uint32_t offset) {
    return (Checkpoints *)((uint8_t *)store + offset);
}

/* Returns the offset of memory that holds zeros, or 0 if the store is full. */
static uint32_t take_memory(Store *store, size_t size) {
    uint32_t used = __atomic_load_n(&store->used, __ATOMIC_RELAXED);
    do {
        if (sizeof(Store) + used + size > store->size)
            return 0;
    } while (!__atomic_compare_exchange_n(&store->used, &used, used + size, false, __ATOMIC_RELAXED,
                                          __ATOMIC_RELAXED));
    return sizeof(Store) + used;
}

Checkpoints *find_checkpoints(Store *store, Bytes file, uint32_t most) {
    size_t allowed = file.size / 100;
    if (allowed < sizeof(Checkpoints) + FEWEST_CHECKPOINTS * sizeof(Checkpoint))
        return NULL;
    size_t room = (allowed - sizeof(Checkpoints)) / sizeof(Checkpoint);
    room = room < most ? room : most;

    uint64_t hash = hash_of(file, store->secrets);
    uint32_t *link = &store->root, ours = 0;
    for (uint64_t path = hash;; path >>= 2) {
        uint32_t offset = __atomic_load_n(link, __ATOMIC_ACQUIRE);
        if (offset == 0) {
            if (!ours)
                ours = take_memory(store, sizeof(Checkpoints) + room * sizeof(Checkpoint));
            if (!ours)
                return NULL;
            *at_offset(store, ours) = (Checkpoints){.hash = hash, .room = room};
            /* If another worker has used this link meanwhile, `offset` becomes what it wrote. */
            if (__atomic_compare_exchange_n(link, &offset, ours, false, __ATOMIC_ACQ_REL,
                                            __ATOMIC_ACQUIRE))
                return at_offset(store, ours);
        }
        Checkpoints *found = at_offset(store, offset);
        if (found->hash == hash && found->room == room)
            return found;
        link = &found->children[path % 4];
    }
}

uint32_t known_checkpoints(const Checkpoints *checkpoints) {
    return __atomic_load_n(&checkpoints->known, __ATOMIC_ACQUIRE);
}

/* Two workers may write one checkpoint at once, but they write the same bytes. */
void add_checkpoint(Checkpoints *checkpoints, uint32_t number, Checkpoint checkpoint) {
    if (number != known_checkpoints(checkpoints) || number >= checkpoints->room)
        return;
    checkpoints->list[number] = checkpoint;
    __atomic_compare_exchange_n(&checkpoints->known, &number, number + 1, false, __ATOMIC_RELEASE,
                                __ATOMIC_RELAXED);
}

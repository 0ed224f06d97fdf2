/* A model of shmring/_broadcast/protocol.py, with its names. test_model.py runs it through spin.
 *
 * Each store to shared memory, each look at it and each system call is one step, and any process may
 * be killed before any step. The model asserts that:
 *   - an item that is taken is whole, is the one published under its number, and stays so while held;
 *   - unless items may be skipped, each reader gets every one from its start to the end;
 *   - nothing is published once a reader has seen the end;
 *   - nobody needs a sleep to time out, except after a death, and then nobody waits for ever;
 *   - a free slot is always found, so those of the dead come back.
 *
 * Set with -D: WRITERS, ITEMS (for each), READERS (1 or 2), CAPACITY, OVERWRITE, LATEST and
 * DEATHS. With EARLY_END the ring may be finished while writers are at work. Without SLEEPS any sleep
 * may end at once, which leaves fewer states but says nothing about hangs.
 * MUTANT names a step that is left out, to show that the model would notice.
 */

#define NONE 0
#define RECHECK_CLAIM 1
#define CLEAR_TAG 2
#define CHECK_TAG 3
#define SEE_MUTEX_AT_END 4
#define KEEP_TAIL 5
#define VACATE 6
#define WAKE_READERS 7
#define LEASE 8
#define WITH(step) (MUTANT != step)

/* The ring's items, one that each writer adds or fills, and two that each reader holds. */
#define SLOTS (CAPACITY + 2 * WRITERS + 2 * READERS)
#define ALL_ITEMS (WRITERS * ITEMS)
#define PROCESSES (WRITERS + READERS + 1) /* Writers, readers, and last the creator. */
#define CREATOR (PROCESSES - 1)
#define VACANT 100
#define TORN 255
#define NOBODY 255
#define MAY_RUN (victim == NOBODY || victim == _pid)

/* The table. */
byte head, tail, tags[SLOTS], item_slots[ALL_ITEMS], cursors[READERS] = VACANT;
bool finished, abandoned, room, turn, news[READERS];

/* The kernel's locks. A holder is 1 + its process. Shared locks are two bits for each reader. */
byte mutex, exclusive[SLOTS], shared[SLOTS];
bool id_locked[READERS], creator_locked = true;
#define TAKEN(id) (1 << (2 * (id)))
#define LEASED(id) (2 << (2 * (id)))

/* What only the model knows. */
byte content[SLOTS], published[ALL_ITEMS], deaths, timeouts, writers_left = WRITERS;
byte readers_left = READERS;
byte victim = NOBODY; /* It alone runs, until the kernel has freed its locks. */
bool gone[PROCESSES], expired[PROCESSES], end_was_seen;
hidden byte k;

inline bury() {
    gone[_pid] = true; expired[_pid] = false; victim = NOBODY
}

#if SLEEPS
inline sleep_on(semaphore) {
    if
    :: atomic { semaphore -> semaphore = false; flag = true }
    :: atomic { expired[_pid] -> expired[_pid] = false; flag = false }
    fi
}
#define wake(semaphore) semaphore = true
#else
#define sleep_on(semaphore) flag = false
#define wake(semaphore) skip
#endif

inline wake_readers() {
    atomic {
        for (k : 0 .. READERS - 1) { if :: cursors[k] < VACANT -> wake(news[k]) :: else fi }
    }
}

inline enter_mutex() {
    do
    :: atomic { mutex == 0 -> mutex = _pid + 1; flag = false; break }
    :: SLEEPS && mutex != 0 -> sleep_on(turn)
    od
}

/* The slowest cursor, or with no reader the furthest. The two cursors are read one by one. */
inline find_oldest_needed() {
    needed = cursors[0];
    atomic {
        k = cursors[READERS - 1];
        if
        :: needed < VACANT || k < VACANT -> needed = (k < needed -> k : needed)
        :: else -> needed = (k > needed -> k : needed) - VACANT
        fi
    }
}

inline end_ring(word) {
    if :: !finished && !abandoned -> word = true :: else fi;
    atomic { wake_readers(); wake(room) }
}

inline check_creator() {
    if :: !creator_locked && !finished && !abandoned -> end_ring(abandoned) :: else fi
}

inline release_mutex_and_slots() {
    atomic {
        mutex = (mutex == _pid + 1 -> 0 : mutex);
        for (k : 0 .. SLOTS - 1) { exclusive[k] = (exclusive[k] == _pid + 1 -> 0 : exclusive[k]) }
    }
}

inline wait_for_room() {
    do
    :: find_oldest_needed();
       if
       :: needed + CAPACITY > head -> break
       :: else ->
          if :: finished || abandoned -> wake(room); goto done :: else fi;
          sleep_on(room);
          if
          :: !flag && WITH(VACATE) ->
             for (i : 0 .. READERS - 1) {
                 atomic {
                     if
                     :: cursors[i] < VACANT && !id_locked[i] -> cursors[i] = cursors[i] + VACANT;
                        wake(room)
                     :: else
                     fi
                 }
             }
             i = 0;
             check_creator()
          :: else
          fi
       fi
    od;
    if :: needed + CAPACITY > head + 1 -> wake(room) :: else fi;
    needed = 0
}

inline claim() {
    slot = 0;
    do
    :: assert(slot < SLOTS);
       if
       :: tags[slot] <= tail ->
          atomic {
              flag = !exclusive[slot] && !shared[slot];
              exclusive[slot] = (flag -> _pid + 1 : exclusive[slot])
          }
          if
          :: flag && (tags[slot] <= tail || !WITH(RECHECK_CLAIM)) -> break
          :: flag && tags[slot] > tail && WITH(RECHECK_CLAIM) -> exclusive[slot] = 0; wake_readers()
          :: !flag
          fi
       :: else
       fi;
       slot++
    od;
    if :: WITH(CLEAR_TAG) -> tags[slot] = 0 :: else fi
}

inline append() {
    atomic { number = head; tags[slot] = number + 1 } /* Only the mutex's holder stores `head`. */
    item_slots[number] = slot;
    atomic { assert(!end_was_seen); published[number] = content[slot]; head = number + 1 }
    if
    :: !OVERWRITE && WITH(KEEP_TAIL) -> find_oldest_needed()
    :: else -> needed = 255
    fi;
    atomic {
        needed = (number + 1 - CAPACITY < needed -> (number < CAPACITY -> 0 : number + 1 - CAPACITY) : needed);
        tail = (needed > tail -> needed : tail);
        needed = 0; number = 0
    }
}

active [WRITERS] proctype writer() provided MAY_RUN {
    byte i, count, slot, number, needed;
    bool flag;
    {
        do
        :: count == ITEMS -> break
        :: else ->
           if :: finished || abandoned -> break :: else fi;
           if :: !OVERWRITE -> wait_for_room() :: else fi;
           claim();
           content[slot] = TORN;
           content[slot] = 1 + _pid * ITEMS + count;
           enter_mutex();
           if :: !finished && !abandoned -> append() :: else fi;
           release_mutex_and_slots();
           wake(turn);
           if :: WITH(WAKE_READERS) -> wake_readers() :: else fi;
           atomic { count++; slot = 0; flag = false }
        od;
done:   skip
    } unless { victim == _pid }
    atomic {
        release_mutex_and_slots();
        i = 0; count = 0; slot = 0; number = 0; needed = 0; flag = false;
        bury(); writers_left--
    }
}

/* Sets `flag` if it has locked `slot`, which holds the item `number`. */
inline take() {
    do
    :: number = head;
       atomic { if :: cursor >= number -> flag = false; number = 0; slot = 0; break :: else fi }
       number = (LATEST -> number - 1 : (tail > cursor -> tail : cursor));
       slot = item_slots[number];
       atomic { flag = !exclusive[slot]; shared[slot] = shared[slot] | (flag -> TAKEN(id) : 0) }
       if
       :: flag ->
          if :: tags[slot] == number + 1 || !WITH(CHECK_TAG) -> break :: else fi;
          atomic { assert(number < tail); shared[slot] = shared[slot] & ~TAKEN(id) }
       :: else -> if :: number >= tail -> break :: else fi
       fi
    od
}

active [READERS] proctype reader() provided MAY_RUN {
    byte cursor, slot, number, held_slot, held_content, id = _pid - WRITERS;
    bool flag;
    {
        id_locked[id] = true;
        enter_mutex();
        atomic { cursor = tail; cursors[id] = cursor }
        mutex = 0;
        wake(turn);
        wake_readers();
        do
        :: take();
           if
           :: flag ->
              /* The new lease begins, and the user drops the one before. */
              atomic {
                  assert(content[slot] == published[number]);
                  assert(number == cursor || (number > cursor && (OVERWRITE || LATEST)));
                  assert(!held_content || content[held_slot] == held_content);
                  shared[held_slot] = shared[held_slot] & ~LEASED(id);
                  shared[slot] = shared[slot] & ~TAKEN(id) | (WITH(LEASE) -> LEASED(id) : 0);
                  held_slot = slot; held_content = content[slot]; cursor = number + 1;
                  slot = 0; number = 0
              }
              atomic { cursors[id] = cursor; flag = false }
              if :: !OVERWRITE -> wake(room) :: else fi
           :: else ->
              check_creator();
              if
              :: finished || abandoned ->
                 if
                 :: !mutex || !WITH(SEE_MUTEX_AT_END) ->
                    atomic { flag = head <= cursor; end_was_seen = end_was_seen || flag }
                    if :: flag -> break :: else fi
                 :: else
                 fi
              :: else
              fi;
              sleep_on(news[id]);
              flag = false
           fi
        od;
        assert(!held_content || content[held_slot] == held_content);
        cursors[id] = cursor + VACANT;
        wake(room)
    } unless { victim == _pid }
    atomic {
        mutex = (mutex == _pid + 1 -> 0 : mutex);
        for (k : 0 .. SLOTS - 1) { shared[k] = shared[k] & ~(TAKEN(id) | LEASED(id)) }
        cursor = 0; slot = 0; number = 0; held_slot = 0; held_content = 0; flag = false;
        id_locked[id] = false; bury(); readers_left--
    }
}

/* It finishes the ring at any moment, or after the writers. */
active proctype creator() provided MAY_RUN {
    {
        EARLY_END || writers_left == 0;
        end_ring(finished)
    } unless { victim == _pid }
    atomic { creator_locked = false; bury() }
}

active proctype killer() provided (victim == NOBODY) {
    do
    :: atomic {
           deaths < DEATHS -> k = 0;
           do :: k < CREATOR -> k++ :: break od;
           if :: !gone[k] -> deaths++; victim = k :: else fi
       }
    :: SLEEPS -> break
    od
}

/* When all stand still, every sleep times out. Writers rightly wait if no reader is left. */
active proctype clock() {
    do
    :: SLEEPS && timeout ->
       if
       :: readers_left == 0 -> break
       :: else ->
          atomic {
              assert(timeouts < deaths);
              timeouts++;
              for (k : 0 .. PROCESSES - 1) { expired[k] = !gone[k] }
          }
       fi
    od
}

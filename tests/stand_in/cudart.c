// The calls of the CUDA runtime that torch makes. Loaded before torch, they hide NVIDIA's.
//
// `ask` hands a call to bridge.py, and waits for the answer. But torch's allocators make some calls
// while they hold their locks, and running Python there could deadlock. Those are answered here,
// and leave a `note`, which Python reads before it does anything else.
//
// Any call that is missing here, such as a kernel's launch, reaches NVIDIA's runtime and fails.

#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

// What NVIDIA's compiler would define for this header.
#define __device_builtin__
#define __host__
#define __device__
#define CUDARTAPI
#define __align__(n) __attribute__((aligned(n)))
#define __builtin_align__(n) __align__(n)
#include <driver_types.h>

enum { DEVICES = 2, HOST = -1 };

// bridge.py has these three too.
typedef struct { const char *name; long arguments[4]; } Call;
typedef struct { long device, capture; } Stream;
typedef struct { long flags, recorded, reached; double reached_at; } Event;

typedef struct Note { Call call; struct Note *next; } Note;

cudaError_t (*stand_in_python)(Call *);
int *stand_in_called_in_fork;  // In memory that forks share.

static pid_t owner;
static pthread_mutex_t notes_lock = PTHREAD_MUTEX_INITIALIZER;
static Note *first_note, **after_last_note = &first_note;
static Stream default_streams[DEVICES] = {{0}, {1}};
static long captures;
static __thread int current_device;
static __thread cudaError_t pending_error;

// The ways to Python

__attribute__((constructor)) static void start(void) {
    owner = getpid();
    stand_in_called_in_fork =
        mmap(NULL, sizeof(int), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
}

static int in_fork(void) {
    if (getpid() == owner) return 0;
    *stand_in_called_in_fork = 1;
    return 1;
}

static cudaError_t outcome(cudaError_t error) { return error ? pending_error = error : error; }

static cudaError_t ask(Call call) {
    return outcome(in_fork() ? cudaErrorInitializationError : stand_in_python(&call));
}

static cudaError_t note(Call call) {
    if (in_fork()) return outcome(cudaErrorInitializationError);
    Note *new = malloc(sizeof *new);
    *new = (Note){call};
    pthread_mutex_lock(&notes_lock);
    *after_last_note = new;
    after_last_note = &new->next;
    pthread_mutex_unlock(&notes_lock);
    return cudaSuccess;
}

int stand_in_take_note(Call *call) {
    pthread_mutex_lock(&notes_lock);
    Note *taken = first_note;
    if (taken) {
        *call = taken->call;
        first_note = taken->next;
        if (!first_note) after_last_note = &first_note;
    }
    pthread_mutex_unlock(&notes_lock);
    int found = taken != NULL;
    free(taken);
    return found;
}

// Devices and errors

cudaError_t cudaGetDeviceCount(int *count) { *count = DEVICES; return cudaSuccess; }
cudaError_t cudaGetDevice(int *device) { *device = current_device; return cudaSuccess; }
cudaError_t cudaDriverGetVersion(int *version) { *version = 13000; return cudaSuccess; }
cudaError_t cudaDeviceCanAccessPeer(int *can, int from, int to) { *can = 0; return cudaSuccess; }
cudaError_t cudaPeekAtLastError(void) { return pending_error; }
cudaError_t cudaDeviceSynchronize(void) { return ask((Call){"wait_for_device", {current_device}}); }

cudaError_t cudaSetDevice(int device) {
    if (device < 0 || device >= DEVICES) return outcome(cudaErrorInvalidDevice);
    current_device = device;
    return cudaSuccess;
}

cudaError_t cudaGetLastError(void) {
    cudaError_t error = pending_error;
    pending_error = cudaSuccess;
    return error;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
    *properties = (struct cudaDeviceProp){
        .name = "stand-in runtime (no GPU)", .major = 8, .totalGlobalMem = 8L << 30, .warpSize = 32,
    };
    return cudaSuccess;
}

// Of the driver. torch asks them to learn whether a device has a context yet.
int cuCtxGetCurrent(void **context) { *context = &owner; return 0; }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { *active = 1; return 0; }

// Memory

static cudaError_t allocate(void **address, size_t size, int device) {
    *address = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (*address == MAP_FAILED) return outcome(cudaErrorMemoryAllocation);
    return note((Call){"allocated", {(long)*address, size, device}});
}

cudaError_t cudaMalloc(void **to, size_t size) { return allocate(to, size, current_device); }
cudaError_t cudaHostAlloc(void **to, size_t size, int flags) { return allocate(to, size, HOST); }
cudaError_t cudaFree(long address) { return note((Call){"freed", {address}}); }
cudaError_t cudaFreeHost(long address) { return cudaFree(address); }
cudaError_t cudaHostUnregister(long address) { return ask((Call){"unregister", {address}}); }

cudaError_t cudaHostRegister(long address, size_t size, int flags) {
    return ask((Call){"register", {address, size}});
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, long address) {
    *attributes = (struct cudaPointerAttributes){cudaMemoryTypeUnregistered};
    return ask((Call){"memory_type", {address, (long)&attributes->type}});
}

// Streams

static Stream *named(Stream *stream) { return stream ? stream : &default_streams[current_device]; }

Stream *stand_in_default_stream(int device) { return &default_streams[device]; }

cudaError_t cudaStreamCreateWithPriority(Stream **stream, int flags, int priority) {
    *stream = malloc(sizeof **stream);
    **stream = (Stream){current_device};
    return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    *least = 0, *greatest = -1;
    return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(Stream *stream) {
    return ask((Call){"wait_for_stream", {(long)named(stream)}});
}

cudaError_t cudaStreamWaitEvent(Stream *stream, Event *event, int flags) {
    return ask((Call){"hold_stream", {(long)named(stream), (long)event}});
}

cudaError_t cudaMemcpyAsync(long to, long from, size_t size, int kind, Stream *stream) {
    return ask((Call){"copy", {to, from, size, (long)named(stream)}});
}

cudaError_t cudaMemcpyPeerAsync(long to, int to_device, long from, int from_device, size_t size,
                                Stream *stream) {
    return cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, stream);
}

// Events. Their memory is never freed, since queued work writes to it.

cudaError_t cudaEventCreateWithFlags(Event **event, unsigned flags) {
    *event = malloc(sizeof **event);
    **event = (Event){flags};
    return cudaSuccess;
}

cudaError_t cudaEventDestroy(Event *event) { in_fork(); return cudaSuccess; }

cudaError_t cudaEventSynchronize(Event *event) {
    Call call = {"wait_for_event", {(long)event}};
    // The allocators' events have these flags. After a user's, bridge.py reads the note at once.
    return event->flags == cudaEventDisableTiming ? note(call) : ask(call);
}

cudaError_t cudaEventRecord(Event *event, Stream *stream) {
    return note((Call){"recorded", {(long)event, ++event->recorded, (long)named(stream)}});
}

cudaError_t cudaEventRecordWithFlags(Event *event, Stream *stream, int flags) {
    return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(Event *event) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    int is_due = now.tv_sec + now.tv_nsec / 1e9 >= event->reached_at;
    return event->reached == event->recorded && is_due ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventElapsedTime(float *milliseconds, Event *first, Event *second) {
    if (cudaEventQuery(first) || cudaEventQuery(second)) return outcome(cudaErrorNotReady);
    *milliseconds = (second->reached_at - first->reached_at) * 1e3;
    return cudaSuccess;
}

// Graphs. The number of a capture also stands for its graph.

cudaError_t cudaStreamBeginCapture(Stream *stream, enum cudaStreamCaptureMode mode) {
    stream->capture = ++captures;
    return ask((Call){"begin_capture", {(long)stream, mode == cudaStreamCaptureModeGlobal}});
}

cudaError_t cudaStreamEndCapture(Stream *stream, long *graph) {
    *graph = stream->capture;
    stream->capture = 0;
    return ask((Call){"end_capture", {(long)stream, *graph}});
}

cudaError_t cudaStreamGetCaptureInfo(Stream *stream, int *status, long *capture, long *graph) {
    long number = named(stream)->capture;
    *status = number ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
    if (capture) *capture = number;
    if (graph) *graph = number;
    return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(Stream *stream, int *status) {
    return cudaStreamGetCaptureInfo(stream, status, NULL, NULL);
}

cudaError_t cudaGraphLaunch(long graph, Stream *stream) {
    return ask((Call){"replay", {graph, (long)named(stream)}});
}

cudaError_t cudaGraphGetNodes(long graph, void *nodes, size_t *count) {
    *count = 1;  // torch warns of a graph that has none.
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(long *runnable, long graph, long flags) {
    *runnable = graph;
    return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(int *mode) { return cudaSuccess; }
cudaError_t cudaGraphDestroy(long graph) { return cudaSuccess; }
cudaError_t cudaGraphExecDestroy(long graph) { return cudaSuccess; }

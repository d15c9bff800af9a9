/* Takes the place of CUDA's runtime. It reports a card whose memory is host memory, and launches no kernel. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <driver_types.h>

static __thread int current, last_error;
static size_t used, handles = 16;
static struct { char *start; size_t size; int is_pinned; } blocks[1 << 16];
static int block_count;

static size_t setting(const char *name) { return strtoull(getenv(name), 0, 10); }
static int failing(int error) { return last_error = error; }
static int new_handle(void **handle) { *handle = (void *)__sync_add_and_fetch(&handles, 16); return 0; }

static int take(void **start, size_t size, int is_pinned) {
    if (!is_pinned && used + size > setting("SIMULATED_BYTES")) return failing(cudaErrorMemoryAllocation);
    *start = mmap(0, size + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    int index = __sync_fetch_and_add(&block_count, 1);
    blocks[index].start = *start, blocks[index].size = size, blocks[index].is_pinned = is_pinned;
    if (!is_pinned) __sync_add_and_fetch(&used, size);
    return 0;
}
static int find(const char *address) {
    for (int index = 0; index < block_count; index++)
        if (blocks[index].start <= address && address < blocks[index].start + blocks[index].size) return index;
    return -1;
}
int cudaMalloc(void **start, size_t size) { return take(start, size, 0); }
int cudaHostAlloc(void **start, size_t size, unsigned flags) { return take(start, size, 1); }
int cudaFree(void *start) {
    int index = find(start);
    if (index < 0) return 0;
    size_t size = blocks[index].size;
    blocks[index].size = 0;
    if (!blocks[index].is_pinned) __sync_sub_and_fetch(&used, size);
    return munmap(start, size + 1);
}
int cudaFreeHost(void *start) { return cudaFree(start); }
int cudaMemGetInfo(size_t *free, size_t *total) {
    *total = setting("SIMULATED_BYTES"), *free = *total - used;
    return 0;
}
int cudaPointerGetAttributes(struct cudaPointerAttributes *result, const void *address) {
    int index = find(address);
    result->type = index < 0 ? cudaMemoryTypeUnregistered
                 : blocks[index].is_pinned ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    result->device = current;
    return 0;
}
int cudaMemcpy(void *to, const void *from, size_t size) { memmove(to, from, size); return 0; }
int cudaMemcpyAsync(void *to, const void *from, size_t size) { memmove(to, from, size); return 0; }
int cudaMemsetAsync(void *to, int value, size_t size) { memset(to, value, size); return 0; }

int cudaGetDeviceCount(int *count) { *count = setting("SIMULATED_CARDS"); return 0; }
int cudaGetDevice(int *device) { *device = current; return 0; }
int cudaSetDevice(int device) { current = device; return 0; }
int cudaGetDeviceProperties(struct cudaDeviceProp *card, int device) {
    int capability = setting("SIMULATED_CAPABILITY");
    *card = (struct cudaDeviceProp){
        .major = capability / 10, .minor = capability % 10, .totalGlobalMem = setting("SIMULATED_BYTES"),
        .multiProcessorCount = 132, .warpSize = 32, .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 2048,
        .regsPerMultiprocessor = 65536, .sharedMemPerBlock = 49152, .sharedMemPerBlockOptin = 232448,
        .sharedMemPerMultiprocessor = 233472, .l2CacheSize = 50 << 20, .maxGridSize = {INT32_MAX, 65535, 65535}};
    snprintf(card->name, sizeof card->name, "%s", getenv("SIMULATED_NAME"));
    return 0;
}
int cudaDriverGetVersion(int *version) { *version = 13000; return 0; }
int cudaGetLastError(void) { int error = last_error; last_error = 0; return error; }
int cudaPeekAtLastError(void) { return last_error; }
const char *cudaGetErrorString(int error) {
    return error == cudaErrorMemoryAllocation ? "out of memory" : "the simulated card has no stand-in for this call";
}
int cudaLaunchKernel() { return failing(cudaErrorNotSupported); }
int cudaLaunchKernelExC() { return failing(cudaErrorNotSupported); }
int __cudaLaunchKernel() { return failing(cudaErrorNotSupported); }

/* All work is done at once, so streams and events have nothing to wait for. */
int cudaStreamCreateWithPriority(void **stream) { return new_handle(stream); }
int cudaEventCreateWithFlags(void **event) { return new_handle(event); }
int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { *least = 0; *greatest = -3; return 0; }
int cudaStreamIsCapturing(void *stream, int *status) { *status = 0; return 0; }
int cudaStreamGetCaptureInfo(void *stream, int *status) { *status = 0; return 0; }
int cudaEventElapsedTime(float *milliseconds) { *milliseconds = 1; return 0; }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active) { *is_active = 1; return 0; }
int cuCtxGetCurrent(void **context) { *context = &handles; return 0; }
#define SUCCEEDS(name) int name() { return 0; }
SUCCEEDS(cudaDeviceSynchronize) SUCCEEDS(cudaStreamSynchronize) SUCCEEDS(cudaStreamQuery) SUCCEEDS(cudaStreamWaitEvent)
SUCCEEDS(cudaEventRecord) SUCCEEDS(cudaEventRecordWithFlags) SUCCEEDS(cudaEventQuery) SUCCEEDS(cudaEventSynchronize)
SUCCEEDS(cudaEventDestroy) SUCCEEDS(cudaThreadExchangeStreamCaptureMode) SUCCEEDS(cudaHostRegister)
SUCCEEDS(cudaHostUnregister)

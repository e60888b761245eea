/* A driver with an sm_80 and an sm_90, of the version in DRIVER_VERSION. It prints each launch, and runs nothing.
   The context of GPU n is n + 1. An address or a stream with bit 44 set belongs to GPU 1. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { INVALID_CONTEXT = 201, NOT_SUPPORTED = 801, MAJOR = 75, MOST_SHARED_MEMORY = 97 };
static __thread long contexts[8];
static __thread int depth;

int cuDriverGetVersion(int *version) { *version = atoi(getenv("DRIVER_VERSION")); return 0; }
int cuInit(void) { return 0; }
/* The compilers ask for this to reach the cache of the driver. */
int cuGetExportTable(void **table) { *table = 0; return NOT_SUPPORTED; }
static int unsupported(void) { return NOT_SUPPORTED; }
static int get(int *device, int ordinal) { *device = ordinal; return 0; }
static int retain(long *context, int device) { *context = device + 1; return 0; }
static int push(long context) { contexts[++depth] = context; return 0; }
static int pop(long *context) { *context = contexts[depth--]; return 0; }
static int current(long *context) { *context = contexts[depth]; return 0; }
static int device_of_context(int *device) { *device = contexts[depth] - 1; return depth ? 0 : INVALID_CONTEXT; }
static int context_of_stream(long stream, long *context) { *context = (stream >> 44 & 1) + 1; return 0; }

static int attribute(int *value, int which, int device) {
    *value = which == MAJOR ? 8 + device : which == MOST_SHARED_MEMORY ? 99 << 10 : 0;
    return 0;
}

static int pointer_attributes(unsigned count, int *which, int **values, long address) {
    *values[0] = 2, *values[1] = address >> 45 & 1, *values[2] = address >> 44 & 1;
    return 0;
}

/* A library, and each kernel in it, is the architecture that its cubin has in the layout of CUDA 13. */
static int load(long *library, unsigned char *cubin) { *library = cubin[49]; return 0; }
static int kernel_of(long *kernel, long library) { *kernel = library; return 0; }

static int launch(long kernel, int gx, int gy, int gz, int bx, int by, int bz, int shared, long stream) {
    printf("sm_%ld on GPU %ld in stream %lx\n", kernel, contexts[depth] - 1, stream);
    return fflush(stdout);
}

int cuGetProcAddress_v2(const char *name, void **function) {
    struct { const char *name; void *function; } known[] = {
        {"cuDriverGetVersion", cuDriverGetVersion}, {"cuInit", cuInit}, {"cuDeviceGet", get},
        {"cuDevicePrimaryCtxRetain", retain}, {"cuCtxPushCurrent", push}, {"cuCtxPopCurrent", pop},
        {"cuCtxGetCurrent", current}, {"cuCtxGetDevice", device_of_context}, {"cuStreamGetCtx", context_of_stream},
        {"cuDeviceGetAttribute", attribute}, {"cuPointerGetAttributes", pointer_attributes},
        {"cuLibraryLoadData", load}, {"cuLibraryGetKernel", kernel_of}, {"cuLaunchKernel", launch},
    };
    *function = unsupported;
    for (unsigned i = 0; i < sizeof known / sizeof *known; ++i)
        if (!strcmp(name, known[i].name)) *function = known[i].function;
    return 0;
}

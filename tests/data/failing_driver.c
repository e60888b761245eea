/* A driver whose cuInit returns INIT_STATUS, and counts its calls. It starts, with no GPU in it, if that is 0.
   With the status 34 it answers every call as the toolkit's stub does. */
#include <stdlib.h>
#include <string.h>

enum { NOT_INITIALIZED = 3, STUB_LIBRARY = 34, NOT_SUPPORTED = 801 };
int starts;

static int status(void) { return atoi(getenv("INIT_STATUS")); }
static int unsupported(void) { return NOT_SUPPORTED; }

int cuInit(void) { ++starts; return status(); }
int cuDeviceGetCount(int *count) { *count = 0; return starts ? status() : NOT_INITIALIZED; }
int cuGetExportTable(void **table) { *table = 0; return NOT_SUPPORTED; }

int cuDriverGetVersion(int *version) {
    *version = atoi(getenv("DRIVER_VERSION"));
    return status() == STUB_LIBRARY ? STUB_LIBRARY : 0;
}

int cuGetProcAddress_v2(const char *name, void **function) {
    *function = unsupported;
    if (!strcmp(name, "cuInit")) *function = cuInit;
    if (!strcmp(name, "cuDriverGetVersion")) *function = cuDriverGetVersion;
    return 0;
}

/* A driver with no GPU, of the version in DRIVER_VERSION. */
#include <stdlib.h>
#include <string.h>

enum { NO_DEVICE = 100 };

int cuDriverGetVersion(int *version) {
    *version = atoi(getenv("DRIVER_VERSION"));
    return 0;
}

int cuInit(void) { return NO_DEVICE; }

int cuGetProcAddress_v2(const char *name, void **function) {
    *function = strcmp(name, "cuDriverGetVersion") ? (void *)cuInit : (void *)cuDriverGetVersion;
    return 0;
}

/* Preloaded, this makes every file lock fail with the error FAILURE: ENOLCK on NFS with no lock daemon, and ENOSYS on
   Lustre with no flock option. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>

enum { GET_LOCK = 5, SET_LOCK = 6, SET_LOCK_AND_WAIT = 7 };

int flock(int file, int operation) {
    errno = FAILURE;
    return -1;
}

int fcntl(int file, int command, void *argument) {
    int (*real)(int, int, void *) = dlsym(RTLD_NEXT, "fcntl");
    if (command == GET_LOCK || command == SET_LOCK || command == SET_LOCK_AND_WAIT) {
        return flock(file, 0);
    }
    return real(file, command, argument);
}

int fcntl64(int file, int command, void *argument) { return fcntl(file, command, argument); }

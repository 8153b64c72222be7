/* Preloaded, it makes one positional read fail as a disk would: the one after `reads_before_failure` others. */
#define _GNU_SOURCE
#include <errno.h>
#include <sys/syscall.h>
#include <unistd.h>

int reads_before_failure = -1;

ssize_t pread(int file, void *buffer, size_t count, off_t offset) {
    if (reads_before_failure >= 0 && reads_before_failure-- == 0) {
        errno = EIO;
        return -1;
    }
    return syscall(SYS_pread64, file, buffer, count, offset);
}

ssize_t pread64(int file, void *buffer, size_t count, off64_t offset) { return pread(file, buffer, count, offset); }

/* For LD_PRELOAD: a wall clock that is TEST_CLOCK seconds ahead. */
#define _GNU_SOURCE
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec *now) {
    const char *ahead = getenv("TEST_CLOCK");
    int failed = syscall(SYS_clock_gettime, clock, now);
    if (!failed && ahead && clock == CLOCK_REALTIME)
        now->tv_sec += atol(ahead);
    return failed;
}

/* clock.h: monotonic time in nanoseconds. Any thread. */
#pragma once

#include <stdint.h>
#include <time.h>

#define NS_PER_US UINT64_C(1000)
#define NS_PER_MS UINT64_C(1000000)
#define NS_PER_S UINT64_C(1000000000)

static inline uint64_t clock_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * NS_PER_S + (uint64_t)now.tv_nsec;
}

static inline struct timespec clock_timespec(uint64_t ns) {
    struct timespec out = {(time_t)(ns / NS_PER_S), (long)(ns % NS_PER_S)};
    return out;
}

static inline double clock_seconds(uint64_t ns) {
    return (double)ns / 1e9;
}

/* thread.h: starts a thread that the program cannot do without. As in mem.h, failure ends the
 * process. The caller joins or detaches it. */
#pragma once

#include <pthread.h>

pthread_t thread_start(void *(*run)(void *), void *arg);

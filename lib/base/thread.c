#include "lib/base/thread.h"

#include <stdlib.h>
#include <string.h>

#include "lib/base/log.h"

pthread_t thread_start(void *(*run)(void *), void *arg) {
    pthread_t thread;
    int code = pthread_create(&thread, NULL, run, arg);
    if (code != 0) {
        log_error("cannot start a thread: %s", strerror(code));
        abort();
    }
    return thread;
}

#include "lib/base/log.h"

#include <stdarg.h>
#include <stdio.h>
#include <time.h>

static const char *program = "tessera";
static enum log_level threshold = LOG_LEVEL_INFO;

void log_init(const char *name, enum log_level least) {
    program = name;
    threshold = least;
}

void log_write(enum log_level level, const char *fmt, ...) {
    static const char *const labels[] = {"DEBUG", "INFO", "WARNING", "ERROR"};
    if (level < threshold)
        return;
    char text[2048];
    va_list args;
    va_start(args, fmt);
    vsnprintf(text, sizeof text, fmt, args);
    va_end(args);
    /* Text that came from a client must not be able to forge a line. */
    for (char *c = text; *c; c++)
        if ((unsigned char)*c < ' ')
            *c = ' ';

    struct timespec now;
    struct tm utc;
    char stamp[32];
    clock_gettime(CLOCK_REALTIME, &now);
    strftime(stamp, sizeof stamp, "%Y-%m-%dT%H:%M:%S", gmtime_r(&now.tv_sec, &utc));
    fprintf(stderr, "%s.%03ldZ %s %s: %s\n", stamp, now.tv_nsec / 1000000, labels[level], program,
            text);
}

/* error.h: a code for the program and a sentence for the person. Any thread. */
#pragma once

enum status {
    ST_OK,
    ST_INVALID,     /* the caller's input is wrong */
    ST_NOT_FOUND,   /* a named thing does not exist */
    ST_TOO_LARGE,   /* past a configured limit */
    ST_BUSY,        /* full for now: the same call may work later */
    ST_UNAVAILABLE, /* a peer or a pool is gone */
    ST_NO_MEMORY,
    ST_IO,
    ST_DEVICE,   /* the device is unusable: the process must end */
    ST_INTERNAL, /* our bug */
};

struct error {
    enum status code;
    char text[400]; /* valid UTF-8, cut to fit */
};

/* Both return the error's code, so that a failure is one statement. */
enum status error_set(struct error *err, enum status code, const char *fmt, ...)
    __attribute__((format(printf, 3, 4)));
/* Puts "<context>: " before the text that err already holds. */
enum status error_prefix(struct error *err, const char *fmt, ...)
    __attribute__((format(printf, 2, 3)));

/* Returns the status of a failed call from the calling function. */
#define TRY(call)                                                                                  \
    do {                                                                                           \
        enum status try_status_ = (call);                                                          \
        if (try_status_ != ST_OK)                                                                  \
            return try_status_;                                                                    \
    } while (0)

/* dialect.h: how one POST route reads its requests and writes its replies. No I/O. */
#pragma once

#include "router/api/request.h"
#include "router/http/exchange.h"

/* What the writers of one reply share. */
struct reply {
    const struct request *request;
    int64_t created;       /* Unix time */
    bool begun;            /* a piece of the stream has been written */
    struct branch *branch; /* whose piece is next */
    bool last;             /* and no other follows */
    struct buf *out;
};

struct dialect {
    /* On a thread of the pool; `err` starts clear. A route that generates or encodes leaves the
     * request planned, and any other writes its whole reply. */
    enum status (*read)(struct request *r, const struct http_request *http, struct buf *whole,
                        struct error *err);
    void (*write_error)(struct reply *reply, const struct error *err);
    /* NULL for dialect_http_status. */
    int (*error_status)(const struct request *r, const struct error *err);

    /* NULL for a route that generates text. Otherwise `read` makes the branches, and this takes
     * each one's readout, which is borrowed. Setting `err` fails the request. */
    void (*take)(struct request *r, uint32_t branch, const Pb__Output *output, struct error *err);
    /* NULL for a route that needs no worker. Writes the whole reply, or if the request streams,
     * what is new in one branch. */
    void (*write)(struct reply *reply);
    const char *stream_type;
    bool encodes; /* the reply is the planned prompt with its rows, as encoding.h writes it */
};

extern const struct dialect chat_dialect, completions_dialect, generate_dialect;
extern const struct dialect tokenize_dialect, detokenize_dialect, encode_dialect;
extern const struct dialect decision_dialect;

int dialect_http_status(enum status code);

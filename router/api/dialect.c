#include "router/api/dialect.h"

int dialect_http_status(enum status code) {
    switch (code) {
    case ST_OK:
        return 200;
    case ST_INVALID:
        return 400;
    case ST_NOT_FOUND:
        return 404;
    case ST_TOO_LARGE:
        return 413;
    case ST_BUSY:
    case ST_NO_MEMORY:
        return 429;
    case ST_UNAVAILABLE:
        return 503;
    default:
        return 500;
    }
}

/* address.h: the list in --router, and the addresses that a name in it stands for. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "lib/base/error.h"

enum { MAX_ADDRESSES = 64 };

enum transport { TRANSPORT_IPC, TRANSPORT_TCP, TRANSPORT_TLS };

struct address {
    enum transport transport;
    char host[256]; /* a name, an IP address without brackets, or a socket's path */
    uint16_t port;
};

struct addresses {
    size_t count;
    struct address items[MAX_ADDRESSES];
};

/* NULL is "local", this user's default socket, whose folder is made here. Only a router may ask
 * for port 0. */
enum status addresses_parse(const char *list, bool is_router, struct addresses *out,
                            struct error *err);
bool addresses_use(const struct addresses *list, enum transport transport);
/* As a user writes it. The caller frees it. */
char *address_url(const struct address *address);
/* Every IP address of a name, up to MAX_ADDRESSES, or else the address itself. May wait for DNS. */
enum status address_resolve(const struct address *name, struct addresses *out, struct error *err);

/* reach.h: which hosts and addresses a client may make the router connect to. Pure functions. */
#pragma once

#include <stdbool.h>
#include <sys/socket.h>

/* NULL for an address of the public internet. Otherwise its kind: "loopback", "private",
 * "link-local" or "reserved". An IPv6 address that stands for an IPv4 one is judged as that. */
const char *reach_refusal(const struct sockaddr *address);

/* Whether the list, with commas between its names, has this host. Case does not matter. */
bool reach_lists_host(const char *list, const char *host);

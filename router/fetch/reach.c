/* The blocks are those that IANA's special-purpose registries mark as not globally reachable. */
#include "router/fetch/reach.h"

#include <netinet/in.h>
#include <stdint.h>
#include <string.h>
#include <strings.h>

static const char LOOPBACK[] = "loopback", PRIVATE[] = "private", LINK_LOCAL[] = "link-local",
                  RESERVED[] = "reserved";

/* The first block that holds an address decides, and the last holds them all. */
struct block {
    uint8_t prefix[16];
    unsigned bits;
    const char *kind;
    unsigned ipv4_at; /* where its addresses hold an IPv4 one; or 0 */
};

static const struct block IPV4[] = {
    {{127}, 8, .kind = LOOPBACK},
    {{10}, 8, .kind = PRIVATE},
    {{172, 16}, 12, .kind = PRIVATE},
    {{192, 168}, 16, .kind = PRIVATE},
    {{100, 64}, 10, .kind = PRIVATE},
    {{168, 63, 129, 16}, 32, .kind = PRIVATE}, /* to a machine in Azure, its own host */
    {{169, 254}, 16, .kind = LINK_LOCAL},
    {{0}, 8, .kind = RESERVED},
    {{192, 0, 0}, 24, .kind = RESERVED},
    {{192, 0, 2}, 24, .kind = RESERVED},
    {{192, 88, 99}, 24, .kind = RESERVED},
    {{198, 18}, 15, .kind = RESERVED},
    {{198, 51, 100}, 24, .kind = RESERVED},
    {{203, 0, 113}, 24, .kind = RESERVED},
    {{224}, 3, .kind = RESERVED}, /* multicast, and all above it */
    {.bits = 0},
};

static const struct block IPV6[] = {
    {{[15] = 1}, 128, .kind = LOOPBACK},
    {{[10] = 0xff, 0xff}, 96, .ipv4_at = 12},   /* mapped */
    {{0, 0x64, 0xff, 0x9b}, 96, .ipv4_at = 12}, /* NAT64 */
    {{0x20, 0x02}, 16, .ipv4_at = 2},           /* 6to4 */
    {{0xfc}, 7, .kind = PRIVATE},
    {{0xfe, 0x80}, 10, .kind = LINK_LOCAL},
    {{0x20, 0x01}, 23, .kind = RESERVED}, /* Teredo among others */
    {{0x20, 0x01, 0x0d, 0xb8}, 32, .kind = RESERVED},
    {{0x3f, 0xff}, 20, .kind = RESERVED},
    {{0x20}, 3, .kind = NULL},
    {.bits = 0, .kind = RESERVED},
};

static bool holds(const struct block *block, const uint8_t *address) {
    unsigned whole = block->bits / 8, rest = block->bits % 8;
    return memcmp(block->prefix, address, whole) == 0 &&
           (rest == 0 || (block->prefix[whole] ^ address[whole]) >> (8 - rest) == 0);
}

static const struct block *find(const struct block *block, const uint8_t *address) {
    while (!holds(block, address))
        block++;
    return block;
}

const char *reach_refusal(const struct sockaddr *address) {
    if (address->sa_family == AF_INET)
        return find(IPV4, (const uint8_t *)&((const struct sockaddr_in *)address)->sin_addr)->kind;
    if (address->sa_family != AF_INET6)
        return RESERVED;
    const uint8_t *bytes = ((const struct sockaddr_in6 *)address)->sin6_addr.s6_addr;
    const struct block *block = find(IPV6, bytes);
    return (block->ipv4_at ? find(IPV4, bytes + block->ipv4_at) : block)->kind;
}

bool reach_lists_host(const char *list, const char *host) {
    for (size_t len; *(list += strspn(list, ", ")); list += len) {
        len = strcspn(list, ", ");
        if (len == strlen(host) && strncasecmp(list, host, len) == 0)
            return true;
    }
    return false;
}

/* greeting.h: what `tessera serve` prints when its cluster is ready. */
#pragma once

#include "deploy/router_client.h"

/* Prints the URL and a request to paste into a shell. The API key itself is never shown. */
void greeting_print(const struct router_client *router, bool takes_pictures, bool needs_key,
                    double seconds);

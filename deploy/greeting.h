/* greeting.h: what `tessera serve` prints when its cluster is ready. */
#pragma once

#include <stdbool.h>

/* Prints the URL and a request to paste into a shell. The API key itself is never shown. */
void greeting_print(const char *url, bool takes_pictures, bool needs_key, double seconds);

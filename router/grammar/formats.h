/* formats.h: JSON Schema's string formats, as regular expressions that match a whole text. Each
 * keeps to the forms that validators and parsers agree on. Constant. */
#pragma once

#include <stdbool.h>

/* NULL if there is none. */
const char *formats_pattern(const char *name);
/* Whether JSON Schema defines it and there is no pattern. Other names are only annotations. */
bool formats_is_unsupported(const char *name);

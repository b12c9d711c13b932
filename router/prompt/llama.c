/* Plain text Llama checkpoints. */
#include "router/prompt/family.h"

const struct family FAMILY_LLAMA = {.content = CONTENT_STRING};

/* json_out.h: writes JSON values straight into a buffer, for replies made once a token. */
#pragma once

#include <stdint.h>

#include "lib/base/buf.h"

/* Quotes any bytes; those that are not UTF-8 become U+FFFD. Returns the number of characters. */
size_t json_out_bytes(struct buf *out, const char *bytes, size_t len);
/* One byte of valid UTF-8, inside a string. */
void json_out_escaped(struct buf *out, char c);
/* NULL is null. */
void json_out_string(struct buf *out, const char *text);
/* JSON has no infinity, so the least is -9999, as in OpenAI's API. */
void json_out_logprob(struct buf *out, float logprob);
/* A comma, unless an array or object has just been opened. */
void json_out_comma(struct buf *out);
void json_out_ids(struct buf *out, const uint32_t *ids, size_t count);

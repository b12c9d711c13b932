/* codes.h: d3's answer codes, the first 255 of A to Z and AA to ZZ that are one token each. */
#pragma once

#include "router/api/decision/model.h"

/* Fails, through the reader, unless they are the `codes` and `token_ids` that it holds. */
enum status codes_derive(const struct tokenizer *tok, const struct fields *config,
                         char codes[DECISION_MOST_OPTIONS][3]);

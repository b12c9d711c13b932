/* swatch.h: pictures of two plain halves, whose right description is known. Any thread. */
#pragma once

#include "lib/base/buf.h"
#include "lib/base/error.h"

/* Appends a PNG. A colour is a basic CSS name or #RRGGBB, and the size is WIDTHxHEIGHT. */
enum status swatch_make(const char *left, const char *right, const char *size, struct buf *png,
                        struct error *err);

/* certificate.h: a throwaway identity for tests of TLS. */
#pragma once

#include <stdbool.h>

/* Writes a new key, and a certificate for 127.0.0.1 that it has signed, to one PEM file. */
bool certificate_write(const char *path);

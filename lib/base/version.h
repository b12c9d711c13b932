/* version.h: the release number. The Makefile reads it from here. */
#pragma once

#define TESSERA_VERSION "0.2.0"

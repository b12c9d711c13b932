/* serve.h: `tessera serve`, the launcher of a whole cluster on one machine. */
#pragma once

/* The command; returns its exit status. */
int serve_main(int argc, char **argv);

/* drain.h: `tessera drain`, which takes a member out of its pool, or puts it back. */
#pragma once

/* The command; returns its exit status. */
int drain_main(int argc, char **argv);

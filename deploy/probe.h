/* probe.h: `tessera probe`, which sends one question through a real cluster to show what each
 * stage made of it. */
#pragma once

/* The command; returns its exit status. */
int probe_main(int argc, char **argv);

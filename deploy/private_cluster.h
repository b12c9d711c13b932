/* private_cluster.h: a quiet `tessera serve` on a free loopback port, for this process alone. It
 * takes its model and flags from the environment, and stops cleanly if we die. Main thread. */
#pragma once

#include "deploy/child.h"

struct private_cluster {
    struct child serve;
    int output; /* its standard output */
    char url[64];
};

/* Returns when every member is ready. On failure there is nothing to stop. */
enum status private_cluster_start(struct private_cluster *cluster, struct error *err);
void private_cluster_stop(struct private_cluster *cluster);

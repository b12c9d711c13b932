/* gpus.h: `tessera gpus`, which asks the NVIDIA driver for the cards that CUDA_VISIBLE_DEVICES
 * leaves, and takes no memory on any. Main thread. */
#pragma once

#include "deploy/placement.h"

/* Sets n_cards, which is 0 without a driver or a card, and card_bytes. It runs the command as a
 * child, because the driver starts threads that would take this process's signals. */
enum status gpus_find(struct placement_request *request, struct error *err);

/* The command; returns its exit status. */
int gpus_main(int argc, char **argv);

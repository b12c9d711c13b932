/* The encoder's loop on a device that, like a GPU, works while the host goes on. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "encoder/service.h"
#include "tests/unit/proto/stage.h"

enum { MAX_PATCHES = 6, MAX_TILES = 4, STAGES = 3, ROW_WIDTH = 2, ROW_BYTES = 2 * ROW_WIDTH };
/* As large as a picture of 4096x4096 gets on its way in and out, and no whole number of pieces. */
enum { HUGE_WIDTH = (64 << 20) / 3, HUGE_ROWS = (320 << 20) / ROW_BYTES + 1 };

/* These take the place of encoder/runner.c. A tile is one pixel high, and each pixel is a patch
 * and gives a row that is filled with its first byte. A huge tile's rows hold their numbers. */
struct encoder_runner {
    uint8_t rows[BATCHES_IN_FLIGHT][MAX_PATCHES][ROW_BYTES];
    uint32_t *huge_rows;
    const void *results[BATCHES_IN_FLIGHT];
};

const struct encoder_info *encoder_runner_info(const struct encoder_runner *r) {
    static const struct encoder_info info = {"fake",      ROW_WIDTH,  DTYPE_BF16,
                                             MAX_PATCHES, HUGE_WIDTH, STAGES};
    (void)r;
    return &info;
}

enum status encoder_runner_measure(const struct encoder_runner *r, uint32_t width, uint32_t height,
                                   struct tile_cost *cost, struct error *err) {
    (void)r;
    *cost = width == HUGE_WIDTH ? (struct tile_cost){width, HUGE_ROWS}
                                : (struct tile_cost){width, width};
    return height == 1 ? ST_OK : error_set(err, ST_INVALID, "too high");
}

void encoder_runner_launch(struct encoder_runner *r, const struct tile *tiles, uint32_t n) {
    uint32_t row = 0;
    for (uint32_t i = 0; i < n; i++)
        for (size_t x = 0; x < tiles[i].width; x++)
            memset(r->rows[stage.launched % BATCHES_IN_FLIGHT][row++], tiles[i].pixels[3 * x],
                   ROW_BYTES);
    r->results[stage.launched % BATCHES_IN_FLIGHT] = r->rows[stage.launched % BATCHES_IN_FLIGHT];
    stage.launched++;
}

void encoder_runner_launch_stage(struct encoder_runner *r, const struct tile *tile,
                                 uint32_t layer) {
    (void)tile;
    if (layer == STAGES - 1) {
        r->huge_rows = xcalloc(HUGE_ROWS, ROW_BYTES);
        for (uint32_t i = 0; i < HUGE_ROWS; i++)
            r->huge_rows[i] = i;
    }
    r->results[stage.launched % BATCHES_IN_FLIGHT] = r->huge_rows;
    stage.launched++;
}

bool encoder_runner_ready(struct encoder_runner *r) {
    (void)r;
    return stage.collected < stage.finished;
}

enum status encoder_runner_collect(struct encoder_runner *r, const void **rows, struct error *err) {
    *rows = r->results[stage.collected % BATCHES_IN_FLIGHT];
    return stage_collect(err);
}

static enum status run_service(struct member *member, struct error *err) {
    struct encoder_runner runner = {0};
    enum status status = service_run(&runner, member, err);
    free(runner.huge_rows);
    return status;
}

static uint8_t shade(uint64_t batch, uint32_t tile) {
    return (uint8_t)(batch * MAX_TILES + tile);
}

static int32_t priority; /* of the batches sent from now on */

static void send_tiles(uint64_t id, Pb__Tile **tiles, uint32_t n_tiles) {
    Pb__EncodeBatch batch = PB__ENCODE_BATCH__INIT;
    batch.batch = id;
    batch.priority = priority;
    batch.n_tiles = n_tiles;
    batch.tiles = tiles;
    stage_send(LINK_MESSAGE_OF(ENCODE_BATCH, encode_batch, &batch));
}

/* Tile i is i + 1 pixels wide. */
static void send_batch(uint64_t id, uint32_t n_tiles, uint32_t height, size_t bytes_per_column) {
    uint8_t pixels[MAX_TILES][6 * MAX_TILES];
    Pb__Tile tiles[MAX_TILES], *list[MAX_TILES];
    for (uint32_t i = 0; i < n_tiles; i++) {
        pb__tile__init(list[i] = &tiles[i]);
        tiles[i].width = i + 1;
        tiles[i].height = height;
        tiles[i].pixels.data = memset(pixels[i], shade(id, i), sizeof pixels[i]);
        tiles[i].pixels.len = bytes_per_column * (i + 1);
    }
    send_tiles(id, list, n_tiles);
}

static void expect_rows(uint64_t id, uint32_t n_tiles) {
    for (uint32_t i = 0; i < n_tiles; i++) {
        const Pb__EncodedTile *tile = stage_receive(PB__MESSAGE__BODY_ENCODED_TILE)->encoded_tile;
        uint8_t rows[MAX_TILES * ROW_BYTES];
        memset(rows, shade(id, i), sizeof rows);
        assert_true(tile->batch == id && tile->tile == i && tile->type == PB__ROW_TYPE__ROW_BF16);
        assert_int_equal(tile->rows.len, (i + 1) * ROW_BYTES);
        assert_memory_equal(tile->rows.data, rows, tile->rows.len);
    }
}

static void expect_failure(uint64_t id, const char *cause) {
    const Pb__EncodeFailed *failed = stage_receive(PB__MESSAGE__BODY_ENCODE_FAILED)->encode_failed;
    assert_int_equal(failed->batch, id);
    assert_non_null(strstr(failed->reason, cause));
    assert_int_equal(failed->refused, strstr(cause, "already has") || strstr(cause, "cancelled"));
}

static void two_batches_run_at_once_and_a_bad_one_fails_alone(void **state) {
    (void)state;
    stage_open(PB__ROLE__ROLE_ENCODER, run_service);
    for (uint32_t id = 1; id <= 3; id++)
        send_batch(id, id, 1, 3);
    send_batch(4, 0, 1, 3);
    expect_failure(4, "no tiles");
    send_batch(5, 1, 1, 4);
    expect_failure(5, "tile 0: 4 bytes are not 1x1");
    send_batch(6, 1, 2, 6);
    expect_failure(6, "tile 0: too high");
    send_batch(7, 4, 1, 3);
    expect_failure(7, "10 patches");
    stage_await_launches(2);
    stage_drain();
    for (uint32_t id = 1; id <= 3; id++) {
        stage.finished++;
        expect_rows(id, id);
    }
    stage_close(ST_OK, "drained");
}

static void the_queue_is_bounded_and_goes_with_its_link(void **state) {
    (void)state;
    stage_open(PB__ROLE__ROLE_ENCODER, run_service);
    for (uint32_t id = 1; id <= 17; id++)
        send_batch(id, 1, 1, 3);
    expect_failure(17, "already has 16 batches");
    stage_await_launches(2);
    stage_reconnect();
    send_batch(20, 2, 1, 3);
    send_batch(21, 0, 1, 3);
    expect_failure(21, "no tiles");
    stage.finished = 3;
    expect_rows(20, 2);

    stage.broken = true;
    stage.finished++;
    send_batch(22, 1, 1, 3);
    stage_close(ST_DEVICE, "the card is gone");
}

static void an_earlier_priority_goes_first_and_takes_the_last_place(void **state) {
    (void)state;
    stage_open(PB__ROLE__ROLE_ENCODER, run_service);
    priority = 1;
    for (uint32_t id = 1; id <= 16; id++)
        send_batch(id, 1, 1, 3);
    stage_await_launches(2);
    priority = 0;
    send_batch(17, 1, 1, 3);
    expect_failure(16, "already has 16 batches");
    stage.finished = 16;
    for (uint32_t place = 1; place <= 16; place++)
        expect_rows(place < 3 ? place : place == 3 ? 17 : place - 1, 1);
    stage_drain();
    stage_close(ST_OK, "drained");
}

static void send_cancel(uint64_t id) {
    Pb__CancelBatch cancel = PB__CANCEL_BATCH__INIT;
    cancel.batch = id;
    stage_send(LINK_MESSAGE_OF(CANCEL_BATCH, cancel_batch, &cancel));
}

static void a_cancelled_batch_ends_once_and_as_soon_as_it_can(void **state) {
    (void)state;
    stage_open(PB__ROLE__ROLE_ENCODER, run_service);
    uint8_t pixels[3 * (MAX_PATCHES + 1)] = {0};
    Pb__Tile large = PB__TILE__INIT, *list = &large;
    large.width = MAX_PATCHES + 1;
    large.height = 1;
    large.pixels = (ProtobufCBinaryData){sizeof pixels, pixels};
    send_tiles(1, &list, 1);
    stage_await_launches(1);
    send_batch(2, 1, 1, 3);
    stage_await_launches(2);
    send_batch(3, 1, 1, 3);
    for (uint32_t id = 0; id <= 3; id++)
        send_cancel(id);
    expect_failure(3, "cancelled");
    stage.finished = 2;
    expect_failure(1, "cancelled");
    expect_rows(2, 1);
    stage_drain();
    stage_close(ST_OK, "drained");
    assert_int_equal(stage.launched, 2);
}

static void a_huge_tile_lets_batches_pass_and_comes_back_in_pieces(void **state) {
    (void)state;
    stage_open(PB__ROLE__ROLE_ENCODER, run_service);
    Pb__Tile tile = PB__TILE__INIT, *list = &tile;
    tile.width = HUGE_WIDTH;
    tile.height = 1;
    tile.pixels = (ProtobufCBinaryData){(size_t)HUGE_WIDTH * 3, xcalloc(HUGE_WIDTH, 3)};
    send_tiles(1, &list, 1);
    free(tile.pixels.data);
    stage_await_launches(1);
    for (uint32_t id = 2; id <= STAGES; id++) { /* each runs between two of the stages */
        send_batch(id, 2, 1, 3);
        stage_await_launches(2 * id - 2);
        stage.finished += 2;
        expect_rows(id, 2);
        stage_await_launches(2 * id - 1);
    }
    stage.finished++;
    uint32_t row = 0;
    while (row < HUGE_ROWS) {
        const Pb__EncodedTile *piece = stage_receive(PB__MESSAGE__BODY_ENCODED_TILE)->encoded_tile;
        assert_in_range(piece->rows.len, ROW_BYTES, LINK_ROWS_PIECE_BYTES);
        assert_int_equal(piece->first_row, row);
        assert_memory_equal(piece->rows.data, &row, ROW_BYTES);
        row += (uint32_t)piece->rows.len / ROW_BYTES;
    }
    assert_int_equal(row, HUGE_ROWS);
    stage_drain();
    stage_close(ST_OK, "drained");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(two_batches_run_at_once_and_a_bad_one_fails_alone),
        cmocka_unit_test(a_huge_tile_lets_batches_pass_and_comes_back_in_pieces),
        cmocka_unit_test(an_earlier_priority_goes_first_and_takes_the_last_place),
        cmocka_unit_test(a_cancelled_batch_ends_once_and_as_soon_as_it_can),
        cmocka_unit_test(the_queue_is_bounded_and_goes_with_its_link),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

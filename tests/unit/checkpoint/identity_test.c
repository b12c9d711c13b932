/* What members compare before they work together. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>

#include <cmocka.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "lib/base/macros.h"
#include "lib/base/mem.h"
#include "lib/checkpoint/checkpoint.h"

#define LLAMA "tests/fixtures/tiny-llama"

static struct checkpoint identify(const char *model, bool dummy, const char *lora) {
    struct checkpoint ckpt;
    struct error err;
    assert_int_equal(checkpoint_open(&ckpt, model, "main", &err), ST_OK);
    assert_int_equal(checkpoint_open_weights(&ckpt, dummy, lora, &err), ST_OK);
    struct checkpoint digests = ckpt;
    checkpoint_close(&ckpt);
    return digests;
}

static void test_plain_checkpoints_keep_the_values_of_0_1_0(void **state) {
    (void)state;
    static const struct {
        const char *model;
        bool dummy;
        const char *fingerprint, *weights;
    } cases[] = {
        {"tests/fixtures/tiny-llama", false,
         "8a6dfec4d31783caea299bfcc9b7a48ba440e6d1b654651864b1c8a42e6bf442",
         "3401a4d14b1b56d629d88722fc14f057676afb89c4cffc70f0a21b5745f83878"},
        {"tests/fixtures/tiny-qwen3.5", false,
         "0d1d28141a3363d0f90228c636f633dd0dfacb01ccb284dbe1fe3ce6f0991dd0",
         "6deafdb0289adc66307f972a553affe48c5d0e0e322139543d6e66539c1d4047"},
        {"tests/fixtures/tiny-qwen3.5", true,
         "0d1d28141a3363d0f90228c636f633dd0dfacb01ccb284dbe1fe3ce6f0991dd0",
         "ded2e4e0f8fbbaa791e12f2b856703532bca945925dc593b4caafae2aeb89527"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct checkpoint ckpt = identify(cases[i].model, cases[i].dummy, NULL);
        assert_string_equal(ckpt.fingerprint, cases[i].fingerprint);
        assert_string_equal(ckpt.weights_digest, cases[i].weights);
    }
}

static struct checkpoint identify_adapted(int alpha, char second_factor) {
    static const char header[] =
        "{\"layers.0.mlp.up_proj.lora_A.weight\":"
        "{\"dtype\":\"BF16\",\"shape\":[1,64],\"data_offsets\":[0,128]},"
        "\"layers.0.mlp.up_proj.lora_B.weight\":"
        "{\"dtype\":\"BF16\",\"shape\":[104,1],\"data_offsets\":[128,336]}}";
    char dir[] = "/tmp/tessera-test-XXXXXX", body[336] = {[128] = second_factor};
    assert_non_null(mkdtemp(dir));
    char *paths[] = {xasprintf("%s/adapter_config.json", dir),
                     xasprintf("%s/adapter_model.safetensors", dir)};
    FILE *config = fopen(paths[0], "w"), *tensors = fopen(paths[1], "w");
    assert_true(config && tensors);
    fprintf(config, "{\"peft_type\":\"LORA\",\"r\":1,\"lora_alpha\":%d}", alpha);
    fwrite(&(uint64_t){strlen(header)}, sizeof(uint64_t), 1, tensors);
    fputs(header, tensors);
    fwrite(body, sizeof body, 1, tensors);
    fclose(config);
    fclose(tensors);
    struct checkpoint ckpt = identify(LLAMA, false, dir);
    for (size_t i = 0; i < COUNT_OF(paths); i++) {
        unlink(paths[i]);
        free(paths[i]);
    }
    rmdir(dir);
    return ckpt;
}

static void test_an_adapter_counts_among_the_weights(void **state) {
    (void)state;
    struct checkpoint first = identify_adapted(2, 1), again = identify_adapted(2, 1);
    assert_string_equal(first.weights_digest, again.weights_digest);
    struct checkpoint others[] = {identify(LLAMA, false, NULL), identify_adapted(3, 1),
                                  identify_adapted(2, 2)};
    for (size_t i = 0; i < COUNT_OF(others); i++)
        assert_string_not_equal(first.weights_digest, others[i].weights_digest);
    assert_string_not_equal(first.fingerprint, others[0].fingerprint);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_plain_checkpoints_keep_the_values_of_0_1_0),
        cmocka_unit_test(test_an_adapter_counts_among_the_weights),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

#!/usr/bin/env bash
# Everything that needs a GPU. Name some parts to run only those. JOBS of them run at a time.
# TESSERA_BUILD is a build or a dist tree with the test programs, and PYTHON has transformers.
set -uo pipefail
cd "$(dirname "$0")/../.." || exit 1
export TESSERA_BUILD=${TESSERA_BUILD:-build} TESSERA_TEST_DEVICE=cuda PYTHONUNBUFFERED=1
python=${PYTHON:-python3}

unit_test() {
    find "$TESSERA_BUILD/bin" "$TESSERA_BUILD/tests/unit/compute" -name "$1" -type f 2>/dev/null |
        head -n 1
}

kernels() {
    local failed=0
    for name in product attention rowwise deltanet sample transfer; do
        "$@" "$(unit_test "${name}_test")" || failed=1
    done
    return $failed
}

# racecheck reports hazards inside cuBLAS's own kernels (nvjet), and crashes if told to skip them.
racecheck() {
    kernels compute-sanitizer --tool racecheck 2>&1 | tee "$logs/hazards" || return 1
    ! grep -E '^=+ .*(Error|Warning|access at)' "$logs/hazards" | grep -v nvjet
}

check() {
    "$python" -m pytest -q -p no:cacheprovider "$@"
}

# Most of a file's time goes into starting clusters, so the families run side by side.
by_family() {
    printf '%s\0' qwen minicpm 'not qwen and not minicpm' |
        xargs -0 -n 1 -P 3 "$python" -m pytest -q -p no:cacheprovider "$1" -k
}

run_part() {
    case $1 in
    ops) kernels env ;;
    memcheck | synccheck) kernels compute-sanitizer --tool "$1" --error-exitcode 1 ;;
    racecheck) racecheck ;;
    portable) TESSERA_CUDA_PORTABLE=1 run_part ops && TESSERA_CUDA_PORTABLE=1 run_part load ;;
    load) check tests/e2e/test_load.py ;;
    embeds) check tests/e2e/test_{embeds,probe}.py ;;
    caches) by_family tests/e2e/test_caches.py ;;
    deterministic) by_family tests/e2e/test_deterministic.py ;;
    decisions) check -s tests/e2e/test_decisions{,_cua}.py -k 'those_of or same_bytes or causal' ;;
    graphs) check tests/e2e/test_{graphs,step_endings}.py ;;
    ranks) check -s tests/e2e/test_tensor_parallel.py ;;
    logits) check -s tests/reference/test_logits.py ;;
    fp8) check -s tests/reference/test_fp8.py -k dequantised ;;
    lora) check -s tests/reference/test_lora.py -k 'every_projection and qwen or fp8' ;;
    *) echo "there is no part called $1" && return 1 ;;
    esac
}

(($#)) || set -- racecheck ranks logits fp8 memcheck synccheck portable deterministic caches \
    decisions lora load embeds graphs ops
logs=$(mktemp -d)
trap 'rm -rf "$logs"' EXIT

# Each part's output comes in one piece, as soon as it ends.
report_part() {
    local start=$SECONDS outcome=passed
    run_part "$1" >"$logs/$1" 2>&1 && touch "$logs/$1.passed" || outcome=FAILED
    flock "$logs" sed -e "1i ==== $1 $outcome in $((SECONDS - start)) s" -e '/^\[ RUN /d' "$logs/$1"
}

for part; do
    while (($(jobs -rp | wc -l) >= ${JOBS:-6})); do wait -n; done
    report_part "$part" &
done
wait

failed=0
for part; do
    [[ -e $logs/$part.passed ]] || failed=$((failed + 1))
done
echo "$(($# - failed)) passed, $failed failed"
((failed == 0))

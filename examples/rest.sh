#!/usr/bin/env bash
# Discover the GPUs, take 8, run an all-reduce and gather rows, with curl alone.
#
#   gpumuster serve --simulate 2x4     # It says which file holds the token.
#   GPUMUSTER_TOKEN=$(cat THAT_FILE) examples/rest.sh
set -euo pipefail
url=${GPUMUSTER_URL:-http://127.0.0.1:7411}

call() {  # METHOD PATH [JSON]. The header comes from a pipe, so the token is in nobody's process list.
    curl --silent --show-error --fail-with-body --request "$1" "$url/v1$2" ${3:+--data "$3"} \
        --header @<(echo "Authorization: Bearer $GPUMUSTER_TOKEN")
    echo
}

call GET /topology
call POST /groups '{"gpus": 8, "name": "curl"}'
trap 'call DELETE /groups/curl' EXIT

call POST /groups/curl/collectives \
    '{"collective": "all_reduce", "op": "sum", "inputs": [[1], [2], [3], [4], [5], [6], [7], [8]]}'

call PUT /groups/curl/tensors/table "{\"shape\": [80, 5], \"data\": [$(seq -s , 0 399)]}"
call POST /groups/curl/tensors/table/gather '{"rows": [0, 20, 30, 45, 75]}'

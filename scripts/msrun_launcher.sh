#!/usr/bin/env bash
# MindFormers' launch script, on top of `mindtrain launch`. It always waits for the job, whatever JOIN says.
set -euo pipefail

case $# in
  1) options=(--worker_num 8) ;;
  2) options=(--worker_num "$2") ;;
  6) options=(--worker_num "$2" --master_port "$3" --log_dir "$4" --join "$5" --cluster_time_out "$6") ;;
  9) options=(--worker_num "$2" --local_worker_num "$3" --master_addr "$4" --master_port "$5" --node_rank "$6"
              --log_dir "$7" --join "$8" --cluster_time_out "$9") ;;
  *)
    cat >&2 <<USAGE
usage: bash $0 CMD
       bash $0 CMD WORKER_NUM
       bash $0 CMD WORKER_NUM MASTER_PORT LOG_DIR JOIN CLUSTER_TIME_OUT
       bash $0 CMD WORKER_NUM LOCAL_WORKER MASTER_ADDR MASTER_PORT NODE_RANK LOG_DIR JOIN CLUSTER_TIME_OUT
CMD is one quoted argument, such as "run.py --config qwen3/tiny".
MAX_RESTARTS sets --max_restarts, and HANG_TIME_OUT sets --hang_time_out.
USAGE
    exit 2
    ;;
esac
[ $# -gt 2 ] || options+=(--log_dir output/msrun_log)
[ -z "${HANG_TIME_OUT:-}" ] || options+=(--hang_time_out "$HANG_TIME_OUT")
if command -v npu-smi >/dev/null; then
  options+=(--bind_core True)
fi

source "$(dirname "$0")/interpreter.sh"
# CMD is split as a shell would split it, but nothing in it is expanded or run.
split='
import shlex, sys
from mindtrain.cli import main
try:
    words = shlex.split(sys.argv[1])
except ValueError as error:
    print(f"error: CMD: {error}.", file=sys.stderr)
    sys.exit(2)
sys.exit(main(["launch", *sys.argv[2:], *words]))'
exec "$python" -c "$split" "$1" "${options[@]}" --max_restarts "${MAX_RESTARTS:-0}"

#!/usr/bin/env bash
# The boot command of a ModelArts job: bash scripts/modelarts.sh --config RECIPE --data_url PLACE --train_url PLACE
set -e
source "$(dirname "$0")/interpreter.sh"

# CANN's script runs inside a function, so that it can neither read nor shift the job's arguments.
set_up_cann() {
  local cann_script
  cann_script=$("$python" -m mindtrain.cann) || return 0
  trap 'echo "error: $cann_script ended the shell, so the job did not start." >&2; exit 1' EXIT
  source "$cann_script" || echo "warning: $cann_script failed with code $?, so CANN may not work." >&2
  trap - EXIT
  if [ -d "${ASCEND_HOME_PATH:-}" ]; then
    echo "Using the CANN in $ASCEND_HOME_PATH."
  else
    echo "warning: $cann_script did not set ASCEND_HOME_PATH to a folder, so CANN is not set up." >&2
  fi
}

# A boot command gets no login shell, so only the image's own variables can have set CANN up.
# A job on CPUs needs no CANN, so its absence is left for a job on NPUs to refuse.
job=("$python" -m mindtrain modelarts "$@")
[ -d "${ASCEND_HOME_PATH:-}" ] || set_up_cann
exec "${job[@]}"

#!/usr/bin/env bash
# Installs mindtrain with its development tools and runs the tests. Arguments go to pytest.
# With --quick it runs the tests that compile nothing and download nothing, in about two minutes.
set -euo pipefail
source "$(dirname "$0")/environment.sh" "[dev]"
cd "$root"
exec python -m pytest --numprocesses 2 --dist loadfile "$@"

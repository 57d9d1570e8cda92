#!/usr/bin/env bash
# Turns a CANN image into one that ModelArts can start: bash container/setup.sh [ROOT]
# With ROOT, the user and the environment are made under that folder, and the machine is left as it is.
set -euo pipefail

checkout=$(cd "$(dirname "$0")/.." && pwd)
root=${1:+$(cd "$1" && pwd)}
python=${PYTHON:-python3}
home=/home/ma-user
venv=$root$home/venv
PATH=$PATH:/usr/sbin:/sbin

fail() {
  echo "error: $*" >&2
  exit 1
}

check_cann() {
  local script folder version
  script=$(PYTHONPATH=$checkout "$python" -B -m mindtrain.cann "$root$home/Ascend" "$root/usr/local/Ascend") ||
    fail "the base image needs one CANN, and Python 3.10, 3.11 or 3.12."
  folder=$(env -u ASCEND_HOME_PATH bash -c 'source "$0" >&2; echo "$ASCEND_HOME_PATH"' "$script")
  [ -d "$folder" ] || fail "$script did not set ASCEND_HOME_PATH to a folder."
  # MindSpore reads the version from this file too, and accepts these four.
  version=$(sed -n 's/^Version=//p' "$folder/compiler/version.info" 2>/dev/null) || true
  case $version in
    9.0.*) echo "Found CANN $version in $folder." ;;
    8.[235].*) echo "warning: MindSpore 2.9 accepts CANN $version, but its own operators are built for 9.0." >&2 ;;
    "") echo "warning: the CANN in $folder does not state its version. MindSpore 2.9 is built for 9.0." >&2 ;;
    *) fail "MindSpore 2.9 does not accept CANN $version. Choose a base image with CANN 9.0." ;;
  esac
}

# Without gcc and Python's headers, the OBS SDK's crcmod silently leaves out its C code. Rehearsal needs g++.
install_compilers() {
  local headers
  headers=$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')
  if command -v gcc >/dev/null && command -v g++ >/dev/null && [ -f "$headers/Python.h" ]; then
    return
  elif [ -n "$root" ]; then
    fail "install gcc, g++ and Python's headers first. With ROOT, no system package is installed."
  elif command -v apt-get >/dev/null; then
    apt-get update
    DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends gcc g++ python3-dev python3-venv
    rm -rf /var/lib/apt/lists/*
  else
    yum install -y gcc gcc-c++ python3-devel
    yum clean all
  fi
}

accounts() {
  "$1" ${root:+--prefix "$root"} "${@:2}"
}

name_group() {
  local name=$1 number=$2 present
  present=$(awk -F: -v number="$number" '$3 == number { print $1; exit }' "$root/etc/group")
  if [ -z "$present" ]; then
    accounts groupadd --gid "$number" "$name"
  elif [ "$present" != "$name" ]; then
    accounts groupmod --new-name "$name" "$present"
  fi
}

# ModelArts runs a job as 1000:100. The NPUs' device files belong to the host's HwHiAiUser group, which is 1000.
add_user() {
  local other
  # A second name for the same number, such as Ubuntu's default user, would give the job that user's home.
  for other in $(awk -F: '$3 == 1000 && $1 != "ma-user" { print $1 }' "$root/etc/passwd"); do
    accounts userdel "$other"
  done
  name_group ma-group 100
  name_group HwHiAiUser 1000
  if ! grep -q '^ma-user:[^:]*:1000:100:' "$root/etc/passwd"; then
    accounts useradd --uid 1000 --gid 100 --home-dir "$home" --shell /bin/bash --no-create-home --no-log-init ma-user
  fi
  accounts usermod --append --groups HwHiAiUser ma-user
}

# The environment is new, so that the base image's NumPy 2 stays out of it.
# It is the user's own, because ModelArts installs a job's pip-requirements.txt as that user.
install_package() {
  "$python" -m venv "$venv"
  # Given both at once, pip settles on SciPy before it knows MindFormers' pins, and backtracks to one that does not build.
  "$venv/bin/python" -m pip install --no-cache-dir --prefer-binary "${checkout}[obs]"
  "$venv/bin/python" -m pip install --no-cache-dir --prefer-binary --requirement "$checkout/container/requirements.txt"
  # MindSpore's wheel for aarch64 is labelled as fit for any machine, so only an import shows that it suits this one.
  "$venv/bin/python" -c 'import mindspore, obs'
  chown -R 1000:100 "$root$home"
}

check_cann
install_compilers
add_user
install_package
echo "Ready. The boot command is: bash $home/venv/bin/modelarts.sh --config RECIPE"

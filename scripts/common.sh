# Shared by the set-up scripts, which run from the repository's root.

say() { echo "==> $*"; }
fail() { echo "error: $*" >&2; exit 2; }
have() { command -v "$1" >/dev/null 2>&1; }

apt_install() {
  have apt-get || return 1
  sudo=
  if [ "$(id -u)" != 0 ]; then have sudo || return 1; sudo=sudo; fi
  say "Installing $1 with ${sudo:+sudo }apt-get"
  # With make -j the scripts run side by side, and a second apt-get would fail on the first one's lock.
  flock -o scripts $sudo apt-get update -qq || true
  flock -o scripts $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "$1" >/dev/null
}

conda_install() {
  folder=$1; shift
  for conda in micromamba mamba conda; do
    have $conda || continue
    say "Installing $* from conda-forge into $folder with $conda"
    $conda create -q -y -p "$PWD/$folder" --override-channels -c conda-forge "$@" && return
  done
  return 1
}

# A distribution builds its Python with profile-guided optimization, which pyenv leaves out. Such a Python imports
# torch about a sixth faster. It is preferred only if it can make an environment and compile extensions.
system_python() {
  [ -f /usr/include/python3.11/Python.h ] && /usr/bin/python3.11 -c 'import ensurepip' 2>/dev/null &&
    echo /usr/bin/python3.11
}

make_venv() {
  [ -x "$1/bin/pip" ] && return
  for python in ${PYTHON:-$(system_python) python3.11 python3.12 python3.13 python3.14 python3 python}; do
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || continue
    say "Creating $1 with $python"
    "$python" -m venv "$1" && return
    apt_install "$(basename "$python")-venv" && "$python" -m venv "$1" && return
    fail "$python cannot create a virtual environment. Install its venv module."
  done
  fail "Python 3.11 or newer is needed. Install it, or name it with PYTHON=/path/to/python."
}

# An environment is current while the files that describe it are unchanged.
is_current() { venv=$1; shift; [ "$(cat "$venv/.ready" 2>/dev/null)" = "$(cat "$@" | cksum)" ]; }
mark_current() { venv=$1; shift; cat "$@" | cksum >"$venv/.ready"; }

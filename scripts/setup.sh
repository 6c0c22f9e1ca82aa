# Creates .venv with the tested versions, and installs redis-server if there is none.
set -eu
. scripts/common.sh

if ! is_current .venv pyproject.toml constraints.txt; then
  make_venv .venv
  say "Installing Saltstream and its dependencies into .venv"
  .venv/bin/pip install -q -c constraints.txt -e '.[dev,bench]'
  mark_current .venv pyproject.toml constraints.txt
fi

conda_redis() {
  for conda in micromamba mamba conda; do
    have $conda || continue
    say "Installing redis-server from conda-forge into .venv/redis with $conda"
    $conda create -q -y -p "$PWD/.venv/redis" --override-channels -c conda-forge redis-server &&
      ln -sf "$PWD"/.venv/redis/bin/redis-* .venv/bin/ && return
  done
  return 1
}

have redis-server || [ -x .venv/bin/redis-server ] ||
  apt_install redis-server ||
  { have brew && say "Installing redis with brew" && brew install redis; } ||
  conda_redis ||
  fail "Could not install redis-server with apt, brew or conda. Install it, then run make again."

# Creates .venv with the tested versions, and installs redis-server if there is none.
set -eu
. scripts/common.sh

if ! is_current .venv pyproject.toml constraints.txt; then
  make_venv .venv
  say "Installing Saltstream and its dependencies into .venv"
  .venv/bin/pip install -q -c constraints.txt -e '.[dev,bench]'
  mark_current .venv pyproject.toml constraints.txt
fi

have redis-server || [ -x .venv/bin/redis-server ] ||
  apt_install redis-server ||
  { have brew && say "Installing redis with brew" && brew install redis; } ||
  { conda_install .venv/redis redis-server && ln -sf "$PWD"/.venv/redis/bin/redis-* .venv/bin/; } ||
  fail "Could not install redis-server with apt, brew or conda. Install it, then run make again."

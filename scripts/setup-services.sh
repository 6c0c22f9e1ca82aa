# Installs what `make test-services` runs: SeaweedFS, Docker Compose, Chromium and reasoning-gym.
set -eu
. scripts/common.sh

have chromium || have chromium-browser || have google-chrome ||
  apt_install chromium || fail "Install Chromium, and put it on PATH."
have openssl || apt_install openssl || fail "Install openssl."

[ -x .venv-services/bin/weed ] && [ -x .venv-services/bin/docker-compose ] ||
  conda_install .venv-services seaweedfs docker-compose ||
  fail "Could not install seaweedfs and docker-compose from conda-forge. It needs micromamba, mamba or conda."

# reasoning-gym stays out of .venv, because its pycosat needs a C compiler. Its other dependencies are in .venv.
[ -d .venv-services/python/reasoning_gym ] ||
  .venv/bin/pip install -q -c constraints.txt --no-deps --target .venv-services/python \
    reasoning-gym arckit bfi cellpylib drawsvg magiccube pycosat pyfiglet pytz tabulate zss

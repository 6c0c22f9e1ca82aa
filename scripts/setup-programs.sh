# Installs the programs that `make test-services` runs: SeaweedFS, Docker Compose, Chromium, bubblewrap and openssl.
set -eu
. scripts/common.sh

have chromium || have chromium-browser || have google-chrome ||
  apt_install chromium || fail "Install Chromium, and put it on PATH."
have bwrap || apt_install bubblewrap || fail "Install bubblewrap."
have openssl || apt_install openssl || fail "Install openssl."

[ -x .venv-services/bin/weed ] && [ -x .venv-services/bin/docker-compose ] ||
  conda_install .venv-services seaweedfs docker-compose ||
  fail "Could not install seaweedfs and docker-compose from conda-forge. It needs micromamba, mamba or conda."

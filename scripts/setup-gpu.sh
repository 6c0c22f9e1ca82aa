# Installs what `make test-gpu` needs: a compiler for the simulated GPU, or for Triton on a real one.
set -eu
. scripts/common.sh

have g++ || apt_install g++ || fail "Install g++, and put it on PATH."

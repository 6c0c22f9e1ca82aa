# Installs what the tests of several hosts in `make soak` run: Slurm, munge and iproute2.
set -eu
. scripts/common.sh

have slurmctld || apt_install slurm-wlm || fail "Install Slurm's daemons and munge, and put them on PATH."
have ip || apt_install iproute2 || fail "Install iproute2."

# Installs the Python packages that only `make test-services` needs.
set -eu

# reasoning-gym stays out of .venv, because its pycosat needs a C compiler. Its other dependencies are in .venv.
[ -d .venv-services/python/reasoning_gym ] ||
  .venv/bin/pip install -q -c constraints.txt --no-deps --target .venv-services/python \
    reasoning-gym arckit bfi cellpylib drawsvg magiccube pycosat pyfiglet pytz tabulate zss

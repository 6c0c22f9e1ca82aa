# Installs the Python packages that only `make test-services` needs.
set -eu

# reasoning-gym stays out of .venv, because its pycosat needs a C compiler. Its other dependencies are in .venv.
[ -d .venv-services/python/reasoning_gym ] ||
  .venv/bin/pip install -q -c constraints.txt --no-deps --target .venv-services/python \
    reasoning-gym arckit bfi cellpylib drawsvg magiccube pycosat pyfiglet pytz tabulate zss
[ -d .venv-services/python/textarena ] ||
  .venv/bin/pip install -q -c constraints.txt --no-deps --target .venv-services/python textarena==0.7.4 nltk joblib defusedxml chess python-dotenv

# The pins of openenv and verifiers conflict with each other's and with ours, so each is installed as the manual says.
. scripts/common.sh
if ! is_current .venv-services/openenv scripts/setup-services.sh; then
  make_venv .venv-services/openenv
  # It asks for gradio too, which only its web page uses.
  .venv-services/openenv/bin/pip install -q --no-deps openenv==0.10.0
  .venv-services/openenv/bin/pip install -q fastapi uvicorn websockets 'fastmcp<4' requests pyyaml
  mark_current .venv-services/openenv scripts/setup-services.sh
fi
[ -d .venv-services/verifiers/verifiers ] ||
  .venv/bin/pip install -q --target .venv-services/verifiers verifiers==0.4.0

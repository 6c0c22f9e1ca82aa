"""`rollout.vllm_server` without the fix for tied output heads."""

from rollout import vllm_server
from rollout.engines.vllm.extension import Extension


class Unfixed(Extension):
    def saltstream_refresh_head(self):
        pass


if __name__ == "__main__":
    vllm_server.FLAGS += ["--worker-extension-cls", "tests.support.unfixed_vllm.Unfixed"]
    vllm_server.main()

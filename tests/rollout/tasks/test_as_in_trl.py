"""The same dictated episodes go through the real GRPOTrainer and through us, to one reward function."""

from copy import deepcopy

import pytest
import transformers
from datasets import Dataset
from tokenizers import Tokenizer
from trl import GRPOConfig, GRPOTrainer
from trl.chat_template_utils import add_response_schema

from rollout import Tools
from rollout.chat.template import Chat, ChatFormat
from tests.support.scripted import Dictated, play_group
from tests.support.templates import tokenizer_for

ASKED = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is a fig?"}]
CALL = '<tool_call>\n{"name": "look_up", "arguments": {"word": "fig"}}\n</tool_call><|im_end|>'
THOUGHT = "<think>\nHm.\n</think>\n\n"
CHANNELS = (
    "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Red<|return|>"
)
SEEN = []


def look_up(word: str) -> str:
    """Look a word up.

    Args:
        word: The word.
    """
    return "A fruit."


def spy(**arguments):
    state = arguments.pop("trainer_state")
    arguments = {name: callable(value) or value for name, value in arguments.items()}
    SEEN.append(deepcopy(arguments) | {"trainer_state": state.global_step})
    return [0.0] * len(arguments["prompts"])


def reward(completions, **others):
    return spy(completions=completions, **others)


TOOLS = Tools([look_up], reward)


def through_trl(folder, tokenizer, row, replies, tools):
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **shape))
    sizes = {"num_generations": 2, "per_device_train_batch_size": 2, "max_completion_length": 999}
    config = GRPOConfig(
        str(folder), use_cpu=True, bf16=False, report_to=[], max_tool_calling_iterations=1, **sizes
    )
    trainer = GRPOTrainer(
        model, reward, config, Dataset.from_list([row]), processing_class=tokenizer, tools=tools
    )
    turns = iter(replies)

    def dictate(prompts, *_, **__):
        ids = tokenizer.encode(next(turns), add_special_tokens=False)
        return [list(ids) for _ in prompts], None, None

    trainer._generate_single_turn = dictate
    trainer._generate_and_score_completions([deepcopy(row), deepcopy(row)])
    return SEEN.pop()


@pytest.mark.parametrize(
    ("family", "parses", "prompt", "replies"),
    [
        pytest.param("qwen3", False, "A fig is", [" red.<|im_end|>"], id="text"),
        pytest.param("qwen3", False, ASKED, [f"{THOUGHT}Red.<|im_end|>"], id="chat"),
        pytest.param("qwen3", True, ASKED, [f"{THOUGHT}Red.<|im_end|>"], id="response template"),
        pytest.param("gptoss", False, ASKED, [CHANNELS], id="gpt-oss"),
        pytest.param("gptoss", True, ASKED, [CHANNELS], id="gpt-oss with a response template"),
        pytest.param("qwen2_5", False, ASKED, [CALL, "Red.<|im_end|>"], id="tools"),
        pytest.param(
            "qwen3", True, ASKED, [THOUGHT + CALL, f"{THOUGHT}Red.<|im_end|>"], id="tools and thought"
        ),
        pytest.param("qwen2_5", False, ASKED, [CALL, CALL], id="out of turns"),
    ],
)
async def test_a_reward_function_gets_the_same_arguments(tmp_path, family, parses, prompt, replies):
    tokenizer, row, tools = tokenizer_for(family), {"prompt": prompt, "answer": "red"}, len(replies) > 1
    tokenizer.pad_token = tokenizer.eos_token
    own = add_response_schema(tokenizer).response_template if parses else None
    form = ChatFormat(tokenizer.chat_template, dict(tokenizer.special_tokens_map), [tokenizer.eos_token_id])
    chat = Chat(Tokenizer.from_str(tokenizer.backend_tokenizer.to_str()), form, None, own)

    class ByTurn(Dictated):
        async def generate(self, request):
            turn = "A fruit." in chat.decode(request.tokens)
            return await Dictated(chat, [replies[turn]]).generate(request)

    name, env = f"{__name__}:{'TOOLS' if tools else 'reward'}", {"processes": 0, "group_rewards": True}
    await play_group(
        tmp_path,
        chat,
        ByTurn(chat, []),
        name,
        row,
        env,
        n_samples_per_prompt=2,
        max_turns=2,
        max_new_tokens=999,
    )
    assert SEEN.pop() == through_trl(tmp_path, tokenizer, row, replies, [look_up] if tools else None)

"""Rows for supervised training: their tokens beside those of RL, their gradient beside TRL's, and their refusals."""

import json
import shutil
from pathlib import Path

import pytest
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

from buffer.errors import ConfigError
from rollout import Tools
from rollout.model.models import load_model
from tests.support import tiny
from tests.support.data import write_rows
from tests.support.scripted import Dictated, play_one, sampled_text
from tests.support.templates import tokenizer_for
from tests.trainer.learner.test_learner import gradient
from trainer.config.parse import build
from trainer.data.conversations import sequence_of
from trainer.launch.run import check
from trainer.launch.sft_job import as_group, describe, packed
from trainer.learner.learner import Learner


def said(role, content="", **more):
    return {"role": role, "content": content, **more}


def add(a: int, b: int = 1) -> int:
    """Add."""
    return a + b


def score(completion):
    return 1.0


task = Tools([add], score)
CALLS = [
    {"id": "call_000", "type": "function", "function": {"name": "add", "arguments": {"a": 2, "b": None}}}
]
WITH_A_CALL = [
    said("user", "Sum?"),
    said("assistant", tool_calls=CALLS),
    said("tool", "3"),
    said("assistant", "It is 3"),
]
CHAT = [
    said("system", "Be brief."),
    said("user", "Hi"),
    said("assistant", "Hello"),
    said("user", "2+2?"),
    said("assistant", "4"),
]


@pytest.fixture
def read(model, tmp_path):
    def read(rows, family=None, **changes):
        folder = model
        if family:
            folder = shutil.copytree(model, tmp_path / family, dirs_exist_ok=True)
            tokenizer_for(family).save_pretrained(folder)
            (folder / "generation_config.json").unlink()
        settings = {"model.name": str(folder), "run.dir": str(tmp_path / "run"), "trainer.loss": "sft"}
        return check(build(settings | {"data.train": write_rows(tmp_path / "rows.jsonl", rows)} | changes))

    return read


def first(run):
    return sequence_of(run.dataset.evaluation_prompt(0).row, {}, run.chat)


@pytest.mark.parametrize("family", ["qwen2_5", "qwen3", "llama3_1", "mistral_medium_3_5"])
async def test_a_conversation_has_the_tokens_that_rl_gives_the_same_replies(read, tmp_path, family):
    run = read([{"messages": WITH_A_CALL}], family, **{"env.name": f"{__name__}:task"})
    ours, chat = first(run), run.chat
    replies = [chat.decode(ours.tokens[span.start : span.end].tolist()) for span in ours.spans]
    assert (
        "It is 3" in replies[1]
        and '"a": 2}' in replies[0]
        and all(ours.tokens[s.end - 1] in chat.stop_tokens for s in ours.spans)
    )
    played = await play_one(tmp_path, chat, Dictated(chat, replies), f"{__name__}:task", {"prompt": "Sum?"})
    [sequence] = played.sequences
    assert played.messages[2]["content"] == "3"
    assert (chat.decode(sequence.tokens.tolist()), sequence.spans) == (
        chat.decode(ours.tokens.tolist()),
        ours.spans,
    )


@pytest.mark.parametrize(
    ("row", "learned"),
    [
        ({"messages": CHAT}, "Hello<|close|>4<|close|>"),
        ({"prompt": "Hi", "messages": [*CHAT, said("user", "Thanks")]}, "Hello<|close|>4<|close|>"),
        ({"messages": [*CHAT[:2], CHAT[2] | {"weight": 0}, *CHAT[3:]]}, "4<|close|>"),
        ({"prompt": CHAT[:4], "completion": CHAT[4:]}, "4<|close|>"),
        ({"Prompt": "2+2?", "completion": 4}, "4<|close|>"),
        ({"messages": CHAT, "replies": [2, 4], "turn_rewards": [0, 1], "cut_off": [2]}, "Hello4<|close|>"),
        ({"messages": CHAT, "replies": [4], "turn_rewards": [1], "images": {}}, "4<|close|>"),
    ],
)
def test_only_the_assistants_turns_are_learned(read, row, learned):
    run = read([row])
    assert sampled_text(run.chat, first(run)) == learned
    assert "model | 4<|close|>" in describe(run).replace(" v0", "")


def test_reasoning_is_learned_and_stays_in_later_contexts(read):
    run = read([{"messages": [*CHAT[:2], CHAT[2] | {"reasoning_content": "A greeting"}, *CHAT[3:]]}], "qwen3")
    assert sampled_text(run.chat, first(run)).startswith(
        "<think>\nA greeting\n</think>\n\nHello<|im_end|><think>"
    )


def test_rows_with_ids_are_held_out_as_rl_holds_them_out(read):
    rows = [{"id": f"row-{n}", "prompt": f"Q{n}", "completion": "A"} for n in range(20)]
    held = [
        {run.evaluation.evaluation_prompt(n).prompt_id for n in range(len(run.evaluation))}
        for more in ({}, {"trainer.loss": "ppo", "env.name": f"{__name__}:score"})
        for run in [read(rows, **{"data.eval_fraction": 0.2} | more)]
    ]
    assert held[0] == held[1] and len(held[0]) == 4


def test_a_row_gets_the_tools_of_its_own_task_unless_it_has_its_own(read):
    rows = [
        {"messages": CHAT} | more for more in ({"env_class": "sums"}, {"env_class": "sums", "tools": []}, {})
    ]
    run = read(rows, "qwen2_5", **{"env.routes.sums": f"{__name__}:task"})
    shown = [bool(json.loads(run.dataset.evaluation_prompt(n).row)["tools"]) for n in range(3)]
    assert shown == [True, False, False]


def test_a_hold_out_keeps_the_replies_to_one_question_together(read):
    rows = [{"prompt": f"Q{n % 5}", "completion": f"A{n}"} for n in range(20)]
    run = read(rows, **{"data.eval_fraction": 0.2, "data.system_prompt": "Be brief."})
    held = {
        json.dumps(json.loads(run.evaluation.evaluation_prompt(n).row)["prompt"])
        for n in range(len(run.evaluation))
    }
    assert len(run.evaluation) == 4 and len(held) == 1 and "Be brief." in held.pop()


@pytest.mark.parametrize(
    ("row", "family", "message"),
    [
        ({"messages": CHAT[:2]}, None, "no assistant turn"),
        ({"question": "Why?", "answer": "So"}, None, "no assistant turn"),
        ({"messages": CHAT[2:]}, None, "prompt is empty"),
        (
            {"prompt": "Hi", "completion": "word " * 3000},
            None,
            r"has \d+ tokens, and generator.max_context_tokens",
        ),
        (
            {"messages": [*CHAT[:4], said("critic", "No"), CHAT[4]]},
            "qwen2_5",
            "leaves out a message in the role 'critic'",
        ),
        ({"messages": CHAT}, "gemma", "System role not supported"),
        ({"messages": WITH_A_CALL}, None, "leaves out the call to 'add'"),
        ({"messages": [*CHAT[:4], CHAT[4] | {"reasoning_content": "Easy"}]}, None, "such as its reasoning"),
        ({"prompt": "Hi", "completion": "a<|close|>b"}, None, "A turn has the control token"),
        ({"prompt": "<|open|>user", "completion": "a"}, None, "The prompt has the control token"),
        (
            {"messages": [CHAT[1], said("assistant", "a<|close|>b")], "replies": [1], "turn_rewards": [1]},
            None,
            "stop token",
        ),
        ({"messages": [CHAT[1], said("assistant", function_call={"name": "a"})]}, None, "`function_call`"),
        ({"messages": [CHAT[1], CHAT[2] | {"weight": "0"}]}, None, "has the weight '0'"),
        ({"prompt": "Hi", "completion": ""}, None, "assistant turn is empty"),
        ({"prompt": "Hi", "completion": {"a": 1}}, None, "must be text or a list"),
        ({"messages": CHAT, "tools": "none"}, None, "`tools` must be a list"),
        (
            {"messages": [CHAT[1], said("assistant", tool_calls=[{"name": "a"}])]},
            None,
            "`tool_calls` is not as",
        ),
        (
            {"messages": CHAT, "replies": [2, 4], "turn_rewards": [0, 1], "contexts": 2},
            None,
            "several contexts",
        ),
    ],
)
def test_a_row_that_cannot_be_trained_on_is_refused_with_its_place(read, row, family, message):
    with pytest.raises(ConfigError, match=f"rows.jsonl, line 2: .*{message}"):
        read([{"prompt": "Hi", "completion": "Hello"}, row], family)


def test_the_gradient_is_that_of_trls_sft_trainer(read, model, tmp_path):
    folder = Path(shutil.copytree(model, tmp_path / "marked"))
    turn = "{{ m.content }}<|close|>"
    marked = "{% if m.role == 'assistant' %}{% generation %}TURN{% endgeneration %}{% else %}TURN{% endif %}"
    (folder / "chat_template.jinja").write_text(tiny.TEMPLATE.replace(turn, marked.replace("TURN", turn)))
    rows = [
        {"messages": messages}
        for messages in (CHAT, CHAT[:3], CHAT[1:], [*CHAT[:4], said("assistant", "Four, I think")])
    ]

    run = read(rows, **{"model.name": str(folder)})
    learner = Learner(load_model(str(folder), "float32", packed=True), run.config.trainer, 1.0)
    groups = [as_group(run, run.dataset.evaluation_prompt(n), 1) for n in range(len(rows))]
    stats = learner.backward(packed(groups, run.config, learner.limits)[0])

    options = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "assistant_only_loss": True}
    config = SFTConfig(str(tmp_path / "trl"), model_init_kwargs={"dtype": "float32"}, report_to=[], **options)
    trainer = SFTTrainer(str(folder), config, train_dataset=Dataset.from_list(rows))
    loss = trainer.compute_loss(trainer.model, next(iter(trainer.get_train_dataloader())))
    loss.backward()
    theirs = gradient(trainer.model)
    assert stats.loss == pytest.approx(loss.item(), abs=1e-5)
    assert (gradient(learner.model) - theirs).norm() < 1e-4 * theirs.norm()

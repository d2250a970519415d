"""The chat templates that TRL ships, on a tokenizer that needs no download, and a row of every form."""

import re
from functools import cache
from pathlib import Path

import trl
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from benchmarks.tiny import SPECIAL, tiny_model
from tests.rlhf.support import save_model

TEMPLATES = {path.stem: path for path in sorted(Path(trl.__file__).with_name("chat_templates").glob("*.jinja"))}
_CONTROL_TOKEN = re.compile(
    r"<\|[\w:.]+\|?>|<\w+\|>|<｜[^<>]+｜>|\[/?[A-Z_]{4,}\]|\[gMASK\]|<(?:sop|\w+_of_\w+|SPECIAL_\d+)>|\[e~\[|\]~!?b[\[\]]"
)


@cache
def tokenizer_for(name):
    """A token a byte, and one for each of the template's control tokens. Its EOS is not the end of a turn."""
    template = TEMPLATES[name].read_text()
    vocabulary = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(vocabulary)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    tokenizer.add_special_tokens(sorted(set(_CONTROL_TOKEN.findall(template))))
    names = dict(zip(("pad_token", "bos_token", "eos_token", "unk_token"), SPECIAL, strict=True))
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template, **names)


def model_folder(template, family="llama", **changes):
    tokenizer = tokenizer_for(template)
    model = tiny_model(family, vocab_size=len(tokenizer), max_position_embeddings=4096, **changes)
    return save_model(f"{family}-{template}", model, tokenizer)


def says(role, content, **fields):
    return {"role": role, "content": content, **fields}


HARBOUR = {"type": "object", "properties": {"harbour": {"type": "string", "description": "A name"}}}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Zschema", "parameters": HARBOUR}}]


def call(harbour, number=1):
    return {
        "type": "function",
        "function": {"name": "tide", "arguments": {"harbour": harbour}},
        "id": f"call0000{number}",
    }


ASKED, ANSWERED = says("user", "Zquestion"), says("assistant", "Zanswer")
CALLED = says("assistant", "", tool_calls=[call("Zoban")])
RESULT = says("tool", "Zresult", name="tide", tool_call_id="call00001")
# Every word that starts with Z has to reach the model.
FORMS = {
    "plain": {"messages": [ASKED, ANSWERED]},
    "system": {"messages": [says("system", "Zrules"), ASKED, ANSWERED]},
    "several turns": {"messages": [says("user", "Zhello"), says("assistant", "Zgreeting"), ASKED, ANSWERED]},
    "reasoning": {"messages": [ASKED, ANSWERED | {"reasoning_content": "Zthought", "thinking": "Zthought"}]},
    "reasoning in the text": {"messages": [ASKED, says("assistant", "<think>\nZthought\n</think>\n\nZanswer")]},
    "tools": {"messages": [ASKED, ANSWERED], "tools": TOOLS},
    "call": {"messages": [ASKED, CALLED], "tools": TOOLS},
    "call with text": {"messages": [ASKED, CALLED | {"content": "Zwait"}], "tools": TOOLS},
    "two calls": {"messages": [ASKED, CALLED | {"tool_calls": [call("Zoban"), call("Zwick", 2)]}], "tools": TOOLS},
    "result": {"messages": [ASKED, CALLED, RESULT, ANSWERED], "tools": TOOLS},
    "arguments": {"messages": [ASKED, ANSWERED], "chat_template_kwargs": {"enable_thinking": False}},
    "prefill": {"prompt": [ASKED, says("assistant", "Zstart")], "completion": " Zanswer"},
}
